"""A model that runs in this process, on the engine."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from perstep.core.episode import Message
from perstep.core.settings import PolicySettings
from perstep.core.threads import on_caller
from perstep.engine.batching import Batcher
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.sampling import continuations
from perstep.engine.shortening import shortened
from perstep.models.rendering.renderer import renderer_of
from perstep.models.token_model import TokenModel, Write


class LocalModel(TokenModel):
    """Replies that are awaited together are sampled together, and share what they begin with."""

    def __init__(
        self, engine: Engine, settings: PolicySettings | None = None, rounds: bool = True
    ) -> None:
        super().__init__(renderer_of(engine), engine.room(), settings or PolicySettings())
        self.image_tokens = engine.network.vision.most_tokens if engine.network.vision else 0
        self.engine, self._model = engine, engine.network
        self._batcher = Batcher(engine.sampler, rounds)

    @property
    def version(self) -> int:
        return self.engine.version

    def on(self, engine: Engine) -> "LocalModel":
        """Return another engine's model, with these sampling settings."""
        return LocalModel(engine, self._settings)

    def eager(self) -> "LocalModel":
        """Return this model, but one whose samples join the batch between any two tokens."""
        return LocalModel(self.engine, self._settings, rounds=False)

    def count(self, text: str) -> int:
        """The count of a text that is far past the context is estimated from its ends."""
        encode = partial(self.engine.tokenizer.encode, add_special_tokens=False, verbose=False)
        read = shortened(text, encode, self.max_context)
        return len(encode(read)) * len(text) // max(1, len(read))

    async def probabilities(
        self, prompts: Sequence[list[Message]], choices: Sequence[str]
    ) -> list[list[float] | None]:
        plain = self.with_sampling(temperature=1.0)
        flat = await on_caller(partial(plain.score_choices, [(p, choices) for p in prompts]))
        return list(flat.reshape(len(prompts), len(choices)).tolist())

    def score_choices(
        self, prompts: Iterable[tuple[list[Message], Sequence[str]]]
    ) -> NDArray[np.float64]:
        """Return the probability of each distinct choice after each list of messages, in order."""
        requests = []
        for messages, choices in prompts:
            context = self.renderer.encode(self.renderer.render(messages), start=True)
            context += self.renderer.encode(self.renderer.answer_lead(messages))
            spelled = list(self._spell(tuple(choices)))
            for ids in spelled:
                allowed = tuple(continuations(spelled, ids[:n]) for n in range(len(ids)))
                requests.append(ScoreRequest(context, ids, allowed, self._settings.temperature))
        owner = np.repeat(np.arange(len(requests)), [len(r.decisions()) for r in requests])
        logprobs = self.engine.scorer.logprobs(requests).cpu().numpy()
        return np.exp(np.bincount(owner, logprobs, len(requests)), dtype=np.float64)

    def _seat(self) -> AbstractContextManager[Write]:
        return self._batcher.seat()
