"""Passes through the denoiser, for sampling and for learning alike."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from perstep.core.errors import InputError
from perstep.engine.diffusion.latents import Latent
from perstep.engine.diffusion.pipelines import Unprompted
from perstep.engine.diffusion.schedules import Gaussian, Schedule, schedule_of
from perstep.engine.head import ValueHead

CELLS_A_TOKEN = 8  # for `pack_tokens`: so many places of a latent take the memory of a token


class Denoiser:
    """What a `Network` is to a language model."""

    vision = None

    def __init__(self, pipeline: Unprompted, dtype: torch.dtype, pack_tokens: int) -> None:
        self.pipeline, self.model, self.dtype = pipeline, pipeline.model.eval(), dtype
        self.config, self.device = self.model.config, self.model.device
        self.value_head = ValueHead(pipeline.middle[1]).to(self.device)
        self.at_once = max(1, pack_tokens * CELLS_A_TOKEN // pipeline.shape[1] // pipeline.shape[2])
        self.computed = 0  # each pass reads a latent and writes one
        self._schedule = cache(partial(schedule_of, pipeline.stock.scheduler))
        self._autocast = partial(
            torch.autocast, self.device.type, torch.bfloat16, dtype != self.model.dtype
        )

    def schedule(self, latent: Latent) -> Schedule:
        """After the last step that is drawn, one more pass finishes the picture."""
        return self._schedule(latent.stage.steps + 1)

    def step(self, latent: Latent, output: Tensor, noise: float, to: int = 0) -> Gaussian:
        """Return the law of the next latent, or of that at the level `to`."""
        level, x = latent.stage.level, latent.x.to(self.device)
        return self.schedule(latent).step(x, output, level, to or level + 1, noise)

    def __call__(self, latents: Sequence[Latent]) -> tuple[Tensor, Tensor]:
        """Return the model's output for each latent, and the hidden state for a critic.

        With a prompt, the output is u + guidance (c - u), where u is that for no prompt.
        """
        if any(latent.x.shape != self.pipeline.shape for latent in latents):
            raise InputError("a latent has another shape than this model's")
        x = torch.stack([latent.x for latent in latents]).to(self.device, self.model.dtype)
        times = [self.schedule(latent).times[latent.stage.level] for latent in latents]
        given = x, torch.tensor(times, device=self.device)
        hidden: list[Any] = []
        with self._autocast():
            with self.pipeline.middle[0].register_forward_hook(lambda *a: hidden.append(a[2])):
                output = self.pipeline.output(*given, [one.stage.prompt for one in latents]).float()
            guidance = output.new_tensor([one.stage.guidance_scale for one in latents])
            if self.pipeline.is_prompted and (guidance != 1).any():
                plain = self.pipeline.output(*given, [""] * len(x)).float()
                output = plain + guidance.view(-1, 1, 1, 1) * (output - plain)
        self.computed += 2 * len(x)
        return output, self.pipeline.pooled(hidden[0])
