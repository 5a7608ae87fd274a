"""The engine of a diffusion model. A request has one decision, and its log-prob is a density."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, cast

import torch
from peft import PeftModel
from torch import Tensor

from perstep.core.console import progress
from perstep.core.errors import InputError
from perstep.core.settings import ModelSettings
from perstep.engine import budget, layers, targets
from perstep.engine.core import Engine
from perstep.engine.diffusion import pipelines
from perstep.engine.diffusion.latents import Latent
from perstep.engine.diffusion.network import Denoiser
from perstep.engine.diffusion.sampling import Sampler
from perstep.engine.hardware import keep_freed_memory
from perstep.engine.lora import Lora, adapted, unfreeze
from perstep.engine.packing import ScoreRequest, ValueRequest
from perstep.engine.scoring import Scorer, Scores
from perstep.engine.tree import Ids

PACK_TOKENS, CACHE_GB = 2048, 2.0  # where they are not set

LONG_WORK = 8  # packs, above which a pass shows its progress


class DiffusionEngine(Engine):
    """It has weights, versions and scores as any engine does, and no tokenizer."""

    def __init__(self, denoiser: Denoiser, settings: ModelSettings) -> None:
        self.denoiser = denoiser
        super().__init__(cast("Any", denoiser), None, settings)

    @classmethod
    def opened(
        cls,
        settings: ModelSettings,
        device: torch.device,
        dtype: torch.dtype,
        lora: Lora | None,
        seed: int,
        gradient_checkpointing: bool | None,
    ) -> Self:
        """Only the denoiser learns. LoRA goes on its linear layers."""
        if settings.quantize:
            raise InputError("quantize is for language models")
        learns_whole = lora is not None and lora.rank == 0
        pipeline = pipelines.load(settings.model, torch.float32 if learns_whole else dtype)
        if learns_whole:
            pipeline.merge()
            pipeline.model.requires_grad_(True)
        elif lora and isinstance(pipeline.model, PeftModel):
            unfreeze(pipeline.model, lora)
        elif lora:
            chosen = targets.of_denoiser(pipeline.model, lora.targets)
            pipeline.model = adapted(pipeline.model, lora, seed, chosen)
        pipeline.stock.to(device)
        layers.speed_up(pipeline.model, device)
        if device.type == "cpu":
            keep_freed_memory()
        if gradient_checkpointing:
            pipeline.model.enable_gradient_checkpointing()
        return cls(Denoiser(pipeline, dtype, settings.pack_tokens or PACK_TOKENS), settings)

    @property
    def computed(self) -> int:
        return self.denoiser.computed

    def save(self, folder: Path) -> None:
        self.denoiser.pipeline.save(folder)

    def merge(self, adapter: Path, folder: Path) -> None:
        pipeline = pipelines.load(str(adapter), torch.float32)
        pipeline.merge()
        pipeline.save(folder)

    def _halves(self) -> tuple[Scorer, Any]:
        return _Scorer(self.denoiser), Sampler(self.denoiser, self.settings.cache_gb or CACHE_GB)


class _Scorer(Scorer):
    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser = denoiser
        super().__init__(cast("Any", denoiser), 0)

    def packs(self, requests: Sequence[ScoreRequest]) -> Iterator[Scores]:
        """Requests from one latent share a pass."""
        budget.reading(self.network, (request.context for request in requests))
        askers: dict[Ids, list[int]] = {}
        for place, request in enumerate(requests):
            askers.setdefault(request.context, []).append(place)
        contexts, size = list(askers), self._denoiser.at_once
        packs = [contexts[start : start + size] for start in range(0, len(contexts), size)]
        with progress("scoring: packs", len(packs), len(packs) > LONG_WORK) as advance:
            for pack in packs:
                latents = list(map(Latent.of, pack))
                rows = [
                    self._row(requests[place], latent, output, hidden)
                    for context, latent, output, hidden in zip(
                        pack, latents, *self._denoiser(latents), strict=True
                    )
                    for place in askers[context]
                ]
                logprobs, entropy, values = torch.stack(rows).unbind(1)
                places = [place for context in pack for place in askers[context]]
                index, none = torch.tensor(places, device=values.device), 0 * entropy
                yield Scores(index, logprobs, entropy, none, values, values.new_empty(len(rows), 0))
                advance()

    def likeliest(self, requests: Sequence[ScoreRequest], k: int) -> NoReturn:
        raise InputError("a diffusion model has no likeliest tokens")

    def _row(self, request: ScoreRequest, start: Latent, output: Tensor, hidden: Tensor) -> Tensor:
        """Return the log-density, the entropy and the value."""
        zero = output.new_zeros(())
        if isinstance(request, ValueRequest):
            value = self._denoiser.value_head(hidden[None])[0, request.output]
            return torch.stack([zero, zero, value])
        end = Latent.of(request.action)
        if not end.stage.noise:
            raise InputError("a step that was drawn at temperature 0 has no density to learn from")
        law = self._denoiser.step(start, output, end.stage.noise)
        return torch.stack([law.log_density(end.x.to(output)), zero + law.entropy, zero])
