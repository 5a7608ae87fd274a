"""The policy that samples from the local engine."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from perstep.core.episode import Message
from perstep.core.settings import PolicySettings
from perstep.engine.batching import Batcher
from perstep.engine.core import Engine
from perstep.engine.packing import Request
from perstep.engine.sampling import continuations
from perstep.models.rendering.renderer import renderer_of
from perstep.models.token_model import TokenPolicy, Write


class LocalPolicy(TokenPolicy):
    def __init__(self, engine: Engine, settings: PolicySettings, rounds: bool = True) -> None:
        super().__init__(renderer_of(engine), engine.room(), settings)
        self.engine, self._model = engine, engine.network
        self._batcher = Batcher(engine.sampler, rounds)

    @property
    def version(self) -> int:
        return self.engine.version

    def on(self, engine: Engine) -> "LocalPolicy":
        """Return a policy with these sampling settings and another model."""
        return LocalPolicy(engine, self._settings)

    def eager(self) -> "LocalPolicy":
        """Return a policy like this one, whose samples join the batch between any two tokens."""
        return LocalPolicy(self.engine, self._settings, rounds=False)

    def odds(self, prompts: Iterable[tuple[list[Message], Sequence[str]]]) -> NDArray[np.float64]:
        """Return the probability of each distinct choice after each list of messages, in order."""
        requests = []
        for messages, choices in prompts:
            context = self.renderer.encode(self.renderer.render(messages), start=True)
            context += self.renderer.encode(self.renderer.answer_lead(messages))
            spelled = list(self._spell(tuple(choices)))
            for ids in spelled:
                allowed = tuple(continuations(spelled, ids[:n]) for n in range(len(ids)))
                requests.append(Request(context, ids, allowed, self._settings.temperature))
        owner = np.repeat(np.arange(len(requests)), [len(r.decisions()) for r in requests])
        logprobs = self.engine.scorer.logprobs(requests).cpu().numpy()
        return np.exp(np.bincount(owner, logprobs, len(requests)), dtype=np.float64)

    def _seat(self) -> AbstractContextManager[Write]:
        return self._batcher.seat()
