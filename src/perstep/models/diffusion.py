"""A diffusion model as a policy. An action is a preview, and carries the latent behind it.

The messages say it all: the first has the seed and the settings under `denoise`, and what users
have said is the prompt.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Self

import numpy as np
import torch

from perstep.core import media
from perstep.core.decision import Decision, StepPair, decisions
from perstep.core.episode import Episode, Message, Step, Tokens, text_of
from perstep.core.errors import InputError
from perstep.core.settings import PolicySettings
from perstep.engine import budget
from perstep.engine.batching import Batcher
from perstep.engine.diffusion.core import DiffusionEngine
from perstep.engine.diffusion.latents import Latent, Stage, ids_of
from perstep.engine.diffusion.sampling import Draw
from perstep.models.base import Act, Model, Request, Turn

LATENT = "latent"  # in an action's message


class DiffusionModel(Model):
    """The temperature, from 0 to 1, scales the noise of each step."""

    def __init__(
        self, engine: DiffusionEngine, settings: PolicySettings, rounds: bool = True
    ) -> None:
        if settings.temperature > 1:
            raise InputError("a diffusion model's temperature is its noise, from 0 to 1")
        self.engine, self._settings = engine, settings
        self._scales: Sequence[float] = ()
        self._batcher = Batcher[Draw](engine.sampler, rounds)  # type: ignore[arg-type]

    def eager(self) -> "DiffusionModel":
        return DiffusionModel(self.engine, self._settings, rounds=False)

    def with_noise(self, scales: Sequence[float]) -> Self:
        """Return this policy with the temperature of each step scaled."""
        twin = copy(self)
        twin._scales = scales
        return twin

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
        with self._batcher.seat() as write:
            yield lambda messages, *_: self._act(write, messages, seed)

    async def generate(self, request: Request) -> Step:
        with self._batcher.seat() as write:
            return await self._act(write, request.messages, request.seed)

    async def _act(self, write: Any, messages: list[Message], seed: int) -> Step:
        start = latent_after(messages, self.engine)
        level, context = start.stage.level, ids_of(url := start.url)
        if level >= start.stage.steps:
            raise InputError(f"the picture was finished after {level} steps")
        scale = self._scales[level] if level < len(self._scales) else 1.0
        draw = Draw(url, (seed, level), min(1.0, scale * self._settings.temperature))
        async with budget.writing(self.engine.network, context, 1) as call:
            await write(draw)
            call.wrote = ids_of(draw.end)
        drawn = {"logprobs": [draw.logprob], "temperature": draw.noise}
        return Step(
            action={
                "role": "assistant",
                "content": [media.part_of(draw.preview)],
                LATENT: draw.end,
            },
            tokens=Tokens.of(context, call.wrote, version=self.engine.version, **drawn),
        )


def latent_after(messages: Sequence[Message], engine: DiffusionEngine) -> Latent:
    """Return the latest latent, or else pure noise, under the prompt that the messages now give."""
    said = (message for message in messages if message.get("role") != "assistant")
    prompt = ", ".join(filter(None, map(text_of, said)))
    if prompt and not engine.denoiser.pipeline.is_prompted:
        raise InputError(f"{engine.settings.model} takes no prompt, but was given {prompt!r:.60}")
    if url := next((m[LATENT] for m in reversed(messages) if LATENT in m), None):
        x, stage = Latent.read(url)
        return Latent(x, stage.model_copy(update={"prompt": prompt}))
    asked = next((dict(m["denoise"]) for m in messages if "denoise" in m), None)
    if asked is None:
        raise InputError("a diffusion model plays in --env diffusion, with history = 'full'")
    rng = np.random.default_rng(asked.pop("seed", 0))
    noise = rng.standard_normal(engine.denoiser.pipeline.shape, np.float32)
    return Latent(torch.from_numpy(noise), Stage.checked(asked | {"prompt": prompt}))


class Latents:
    """The ids of steps, from their messages: what an `Encoder` gives for a language model."""

    def __init__(self, engine: DiffusionEngine) -> None:
        self._engine, self.counts = engine, Counter[str]()

    def of_steps(self, episode: Episode) -> list[Tokens]:
        return self.sides(list(decisions(episode)))

    def of_pair(self, pair: StepPair) -> list[Tokens]:
        return [self._tokens(pair.decision, reply) for reply in (pair.chosen, pair.rejected)]

    def sides(self, alike: Sequence[Decision], preface: str = "") -> list[Tokens]:
        return [self._tokens(decision, decision.reply()) for decision in alike]

    def warn(self) -> None:
        """Nothing is ever too long."""

    def _tokens(self, at: Decision, reply: Message) -> Tokens:
        if not isinstance(url := reply.get(LATENT), str):
            raise InputError("a diffusion model learns only from steps that one has taken")
        return Tokens.of(ids_of(latent_after(at.prompt, self._engine).url), ids_of(url))
