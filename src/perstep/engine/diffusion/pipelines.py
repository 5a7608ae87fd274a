"""The `diffusers` pipelines that can be a policy: how each is loaded, prompted and decoded."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import diffusers
import torch
from peft import PeftModel
from torch import Tensor, nn

from perstep.core.errors import InputError
from perstep.engine import loading


class Unprompted:
    """A U-Net on pixels. `model` is the part that denoises, under PEFT if it has an adapter."""

    part = "unet"
    is_prompted = False

    def __init__(self, stock: Any, name: str) -> None:
        self.stock, self.name = stock, name
        self.model: Any = getattr(stock, self.part)
        size = self.model.config.sample_size
        self.shape = self.model.config.in_channels, *([size] * 2 if isinstance(size, int) else size)

    @property
    def middle(self) -> tuple[nn.Module, int]:
        """The layer that a critic reads, and its width."""
        return self.model.mid_block, self.model.config.block_out_channels[-1]

    def pooled(self, output: Any) -> Tensor:
        """Return that layer's mean over the picture."""
        mean: Tensor = output.mean((2, 3))
        return mean

    def output(self, x: Tensor, times: Tensor, prompts: Sequence[str]) -> Tensor:
        output: Tensor = self.model(x, times.long()).sample
        return output

    def pixels(self, latents: Tensor) -> Tensor:
        """Return pictures with values from -1 to 1."""
        return latents

    def save(self, folder: Path) -> None:
        if isinstance(self.model, PeftModel):
            self.model.peft_config["default"].base_model_name_or_path = self.name
            loading.save(self.model, None, folder)
        else:
            self.stock.save_pretrained(folder)

    def merge(self) -> None:
        """Add any adapter into the weights."""
        if isinstance(self.model, PeftModel):
            self.model = self.model.merge_and_unload()


class StableDiffusion(Unprompted):
    """A U-Net on a VAE's latents, which attends to a prompt."""

    is_prompted = True

    def __init__(self, stock: Any, name: str) -> None:
        super().__init__(stock, name)
        self._encoded = lru_cache(maxsize=256)(self._encode)

    def output(self, x: Tensor, times: Tensor, prompts: Sequence[str]) -> Tensor:
        output: Tensor = self.model(x, times.long(), *self._conditions(prompts)).sample
        return output

    def pixels(self, latents: Tensor) -> Tensor:
        vae = self.stock.vae
        unscaled = latents / vae.config.scaling_factor + (vae.config.shift_factor or 0)
        pictures: Tensor = vae.decode(unscaled.to(vae.dtype)).sample
        return pictures

    def _conditions(self, prompts: Sequence[str]) -> list[Tensor]:
        return list(map(torch.cat, zip(*map(self._encoded, prompts), strict=True)))

    def _encode(self, prompt: str) -> list[Tensor]:
        tokenizer = self.stock.tokenizer
        if len(tokenizer.encode(prompt, verbose=False)) > tokenizer.model_max_length:
            raise InputError(f"a prompt is over the {tokenizer.model_max_length} tokens that fit")
        with torch.inference_mode(False), torch.no_grad():
            return [x for x in self._embeddings(prompt) if x is not None]

    def _embeddings(self, prompt: str) -> Any:
        return self.stock.encode_prompt(prompt, self.model.device, 1, False)


class StableDiffusion3(StableDiffusion):
    """A transformer that gives the velocity of a flow."""

    part = "transformer"

    @property
    def middle(self) -> tuple[nn.Module, int]:
        blocks = self.model.transformer_blocks
        return blocks[len(blocks) // 2], self.model.inner_dim

    def pooled(self, output: Any) -> Tensor:
        mean: Tensor = output[1].mean(1)
        return mean

    def output(self, x: Tensor, times: Tensor, prompts: Sequence[str]) -> Tensor:
        output: Tensor = self.model(x, *self._conditions(prompts), times).sample
        return output

    def _embeddings(self, prompt: str) -> Any:
        return self.stock.encode_prompt(
            prompt, None, None, self.model.device, do_classifier_free_guidance=False
        )


KINDS = {
    "DDPMPipeline": Unprompted,
    "DDIMPipeline": Unprompted,
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusion3Pipeline": StableDiffusion3,
}


@loading.in_turn()
def load(name: str, dtype: torch.dtype) -> Unprompted:
    """Return the frozen pipeline of a hub name, a folder, an adapter or a run folder."""
    source = loading.locate(name)
    if base := loading.base_of(source):
        pipeline = load(base, dtype)
        pipeline.model = PeftModel.from_pretrained(pipeline.model, source, torch_device="cpu")
        return pipeline
    diffusers.logging.disable_progress_bar()
    with (
        loading.explaining(f"cannot load the model {name!r}: "),
        warnings.catch_warnings(action="ignore"),  # of its own deprecations
    ):
        index = diffusers.DiffusionPipeline.load_config(source)
        kind = index.get("_class_name")
        absent = {part: None for part, found in index.items() if found == [None, None]}
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(f"it is a {kind}, and perstep runs {', '.join(KINDS)}")
        stock = getattr(diffusers, kind).from_pretrained(
            source, torch_dtype=dtype, use_safetensors=True, **absent
        )
    for part in stock.components.values():
        if isinstance(part, nn.Module):
            part.requires_grad_(False).eval()
    return KINDS[kind](stock, source)
