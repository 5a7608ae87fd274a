"""Putting a LoRA adapter on a model: a new one, or one that was saved."""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from torch import nn

from perstep.core.errors import log
from perstep.core.settings import ModelSettings, TrainSettings
from perstep.engine import targets, wrappers

WEIGHTS = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."


class Lora(NamedTuple):
    """The shape of a new adapter. Rank 0 stands for none, with all weights free."""

    rank: int
    alpha: float = TrainSettings.model_fields["lora_alpha"].default
    targets: tuple[str, ...] | None = None

    @classmethod
    def of(cls, settings: ModelSettings, rank: int) -> Self:
        if isinstance(settings, TrainSettings):
            return cls(rank, settings.lora_alpha, settings.lora_targets)
        return cls(rank)


def make_trainable(model: Any, lora: Lora, seed: int) -> Any:
    """Return the model with new LoRA weights, its existing ones, or (rank 0) all weights free.

    A wrapper's towers stay frozen.
    """
    if lora.rank == 0:
        whole = model.merge_and_unload() if isinstance(model, PeftModel) else model
        for part in wrappers.text_parts(whole):
            part.requires_grad_(True)
        return whole
    if isinstance(model, PeftModel):
        unfreeze(model, lora)
        text = {
            w for part in wrappers.text_parts(model.get_base_model()) for w in part.parameters()
        }
        for weight in set(model.parameters()) - text:
            weight.requires_grad_(False)
        return model
    if lora.targets == targets.ALL_LINEAR and not wrappers.is_wrapper(model.config):
        return _adapted(model, lora, seed, target_modules="all-linear", task_type="CAUSAL_LM")
    chosen = targets.of_language_model(model, lora.targets)
    return adapted(model, lora, seed, chosen, task_type="CAUSAL_LM")


def unfreeze(model: PeftModel, lora: Lora) -> None:
    """Have a saved adapter go on learning, in the shape that it has."""
    model.set_requires_grad("default")
    saved: Any = model.peft_config["default"]
    if lora.targets or lora.alpha not in (Lora(lora.rank).alpha, saved.lora_alpha):
        log.warning(
            "The model's adapter goes on learning, so lora_alpha and lora_targets are unused."
        )


def adapted(model: Any, lora: Lora, seed: int, chosen: targets.Targets, **options: Any) -> Any:
    """Return the model under new LoRA weights, which depend on the seed alone."""
    options |= {"target_modules": chosen.modules, "target_parameters": chosen.parameters or None}
    return _adapted(model, lora, seed, **options)


def opened(model: Any, folder: str) -> Any:
    """Return the model under the adapter in a folder. Raise unless every weight finds its place."""
    config: Any = LoraConfig.from_pretrained(folder)
    renaming = None
    if wrappers.is_wrapper(model.config) and (bare := _bare_layers(Path(folder))):
        prefix = wrappers.text_prefix(model)
        renaming = {r"^model\.": f"{prefix}."}
        moved = {re.sub(r"^model\.", f"{prefix}.", name) for name in bare}
        config.target_modules = {
            name
            for name, module in model.named_modules()
            if name in moved and isinstance(module, nn.Linear | nn.Embedding)
        }
    try:
        adapter = PeftModel.from_pretrained(
            model,
            folder,
            config=config,
            key_mapping=renaming,
            strict_adapter_check="error",
            torch_device="cpu",
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"the adapter does not fit its base model: {cause:.300}") from error
    return _with_full_names(adapter)


def _bare_layers(folder: Path) -> set[str]:
    """Return the layers of an adapter that was made on the language model outside its wrapper."""
    with safe_open(folder / WEIGHTS, "pt") as file:
        keys = file.keys()
    names = {key.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for key in keys}
    is_bare = any(name.startswith("model.layers.") for name in names)
    return names if is_bare else set()


def _adapted(model: Any, lora: Lora, seed: int, **options: Any) -> Any:
    alpha: Any = int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha
    config = LoraConfig(r=lora.rank, lora_alpha=alpha, **options)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it for GPT-2 itself
        torch.default_generator.manual_seed(seed)
        return _with_full_names(get_peft_model(model, config))


def _with_full_names(model: Any) -> Any:
    """PEFT shortens names to suffixes, and on loading takes `up_proj` to mean the experts too."""
    config = model.peft_config["default"]
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    if has_experts:
        config.target_modules = set(model.base_model.targeted_module_names)
    return model
