"""Which weights of a model get LoRA."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from perstep.core.errors import InputError, log
from perstep.engine import wrappers

ALL_LINEAR = ("all-linear",)  # PEFT's shorthand, which takes in routers
_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


class Targets(NamedTuple):
    """The full names of linear layers, and of parameters that hold a matrix for each expert."""

    modules: list[str]
    parameters: list[str]

    def matching(self, suffixes: Sequence[str] | None) -> "Targets":
        """Return those that have one of these suffixes, each of which must match. None is all."""
        if suffixes is None:
            return self
        if not suffixes:
            raise InputError("setting lora_targets: name at least one layer, or leave it unset")
        names = {name: [name] for name in self.modules}
        names |= {name: _aliases(name) for name in self.parameters}
        chosen: set[str] = set()
        for suffix in suffixes:
            found = {name for name, own in names.items() if any(_ends(n, suffix) for n in own)}
            if not found:
                known = {alias.rpartition(".")[2] for own in names.values() for alias in own}
                raise InputError(
                    f"setting lora_targets: {suffix!r} matches no layer that can take LoRA. "
                    f"This model has {', '.join(sorted(known))}."
                )
            chosen |= found
        return Targets(
            [name for name in self.modules if name in chosen],
            [name for name in self.parameters if name in chosen],
        )


def of_language_model(model: Any, suffixes: Sequence[str] | None) -> Targets:
    """Return the linear text layers and the experts, without the routers and the output layer."""
    linear = _linear_layers(model)
    if suffixes == ALL_LINEAR:
        return Targets(linear, [])
    modules = [name for name in linear if not _is_router(model, name)]
    every = Targets(modules, _experts(model))
    if suffixes is None:
        _warn_of_frozen_experts(model, every)
    return every.matching(suffixes)


def of_denoiser(model: nn.Module, suffixes: Sequence[str] | None) -> Targets:
    linear = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    return Targets(linear, []).matching(None if suffixes == ALL_LINEAR else suffixes)


def _linear_layers(model: Any) -> list[str]:
    """Return the names of the linear text layers, other than the output layer."""
    output = model.get_output_embeddings()
    refused = ".out_proj" if model.config.model_type in _MAMBAS else ()  # by PEFT
    return [
        name
        for name, module in _text_modules(model)
        if isinstance(module, nn.Linear | Conv1D) and module is not output
        if not name.endswith(refused)
    ]


def _text_modules(model: Any) -> list[tuple[str, nn.Module]]:
    return list(wrappers.text_model(model).named_modules(prefix=wrappers.text_prefix(model)))


def _is_router(model: nn.Module, name: str) -> bool:
    if "router" in name.split("."):
        return True
    block, gate, _ = f"{name}.".partition(".gate.")
    return bool(gate) and hasattr(model.get_submodule(block), "experts")


def _experts(model: Any) -> list[str]:
    """Quantised experts are left out, since PEFT adds its change to the stored numbers."""
    return [
        f"{name}.{leaf}"
        for name, module in _text_modules(model)
        if "experts" in name.split(".") or type(module).__name__.endswith("Experts")
        for leaf, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and weight.is_floating_point() and weight.element_size() > 1
        if "bias" not in leaf and "scale" not in leaf
    ]


def _warn_of_frozen_experts(model: Any, targets: Targets) -> None:
    has_experts = any(name.endswith(".experts") for name, _ in _text_modules(model))
    if (
        has_experts
        and not targets.parameters
        and not any(".experts." in n for n in targets.modules)
    ):
        log.warning(
            "This model's experts are stored in a form that takes no LoRA, and stay frozen."
        )


def _aliases(parameter: str) -> list[str]:
    """Experts also answer to their module's name, and to those of the layers that were fused."""
    module, _, leaf = parameter.rpartition(".")
    fused = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else []
    return [parameter, module, *(f"{module}.{name}" for name in fused)]


def _ends(name: str, suffix: str) -> bool:
    return name == suffix or name.endswith(f".{suffix}")
