"""A model in training that servers sample from. The template and the ids are still ours."""

import asyncio
import math
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4
from weakref import WeakSet

import numpy as np
from peft import PeftModel

from perstep.core import threads
from perstep.core.errors import InputError, log
from perstep.core.files import remove
from perstep.core.protocols import ModelError
from perstep.core.settings import PolicySettings
from perstep.engine.core import Engine
from perstep.engine.logits import COLDEST
from perstep.engine.sampling import Sample
from perstep.engine.tree import Ids
from perstep.models.rendering.renderer import Renderer
from perstep.models.reply_format import FormatError
from perstep.models.server.replica import Published, Replica
from perstep.models.server.sampling import LABEL, Draw
from perstep.models.server.token_choices import AT_ONCE
from perstep.models.token_model import TokenModel, Write
from perstep.models.usage import StopError

_AHEAD = 64  # tokens that a server writes at once under a grammar, which may refuse the first
_MOST_REFUSED = 256


class ServedModel(TokenModel):
    """An episode stays with one server, which has its earlier turns in its cache."""

    def __init__(
        self,
        renderer: Renderer,
        room: int,
        settings: PolicySettings,
        replicas: Sequence[Replica],
        weights: Published,
    ) -> None:
        super().__init__(renderer, room, settings)
        self._replicas = replicas
        self._weights = replace(weights)  # a copy, or a discarded model would keep them loaded

    @property
    def version(self) -> int:
        return self._weights.version

    @contextmanager
    def _seat(self) -> Iterator[Write]:
        yield self._write

    async def _write(self, sample: Sample) -> None:
        replica = self._replicas[sample.seed[0] % len(self._replicas)]
        while not sample.done:
            ids = sample.context + sample.action
            if allowed := sample.next_ids():
                sample.choose(await self._among(replica, ids, allowed, sample.temperature))
                continue
            await self._write_freely(replica, sample)

    async def _write_freely(self, replica: Replica, sample: Sample) -> None:
        """Keep what the server writes while any grammar allows it, and has many ids to choose from.

        A token that the grammar refuses is drawn again without it, which is a draw under the mask.
        """
        ids, grammar = sample.context + sample.action, sample.grammar
        stop = () if self.renderer.thinks else self._settings.stop  # it would end a thought
        left, refused, kept = sample.max_tokens - len(sample.action), list[int](), 0.0
        while len(refused) < _MOST_REFUSED:
            most = min(left, 1 if refused else _AHEAD) if grammar else left
            seed = int(sample.rng.integers(2**31))
            draw = Draw(most, sample.temperature, seed, self.stop_ids, stop, sample.top_p, refused)
            request = partial(replica.server.write, self._weights.adapter, ids, draw)
            for token, logprob in await replica.sample(self._weights, request):
                if sample.done or sample.next_ids():
                    return
                if grammar and not grammar.allows(token):
                    ids = sample.context + sample.action
                    refused = [*refused, token]
                    kept += math.log(max(-math.expm1(logprob), 1e-30))
                    break
                length = len(sample.action)
                sample.append(token, logprob + kept)
                if len(sample.action) > length + 1:  # forced tokens have followed it
                    return
            else:
                return
        raise FormatError(f"the model put {_MOST_REFUSED} tokens first that its format forbids")

    async def _among(
        self, replica: Replica, ids: Ids, allowed: Ids, temperature: float
    ) -> dict[int, float]:
        """Return the softmax over the allowed ids, whatever the server does to its log-probs."""
        found: dict[int, float] = {}
        for start in range(0, len(allowed), AT_ONCE):
            some = allowed[start : start + AT_ONCE]
            request = partial(replica.server.logprobs, self._weights.adapter, ids, some)
            found |= await replica.sample(self._weights, request)
        if not found.keys() >= set(allowed):
            url = replica.client.url
            raise ModelError(f"{url} gave no log-probs for the choices: update it")
        scores = np.array([found[token] for token in allowed]) / max(temperature, COLDEST)
        return dict(zip(allowed, (scores - np.logaddexp.reduce(scores)).tolist(), strict=True))


class Publisher:
    """Hands an engine's weights to the servers, through a folder that they can all read.

    Each adapter has a name that was never used, or a server would answer from the cache of the old
    one. It is unloaded once nothing holds its `Published`. `advice` ends the error if they refuse.
    """

    def __init__(
        self, engine: Engine, replicas: Sequence[Replica], folder: Path, advice: str = ""
    ) -> None:
        self._engine, self._replicas, self._folder = engine, replicas, folder.resolve()
        self._advice = advice or (
            f"It must read {self._folder}, and be started as `perstep docs scaling` says."
        )
        self._held, self._loaded = WeakSet[Published](), set[str]()
        self._latest: tuple[object, Published] | None = None
        self._has_begun = False

    def __call__(self) -> Published:
        """Return the engine's present weights, which the servers now have."""
        if not self._latest or self._latest[0] != self._engine.stamp:
            self._latest = self._engine.stamp, self._publish()
        return self._latest[1]

    def close(self) -> None:
        """Leave each server as it was found."""
        for replica in self._replicas:
            try:
                threads.run(replica.close(), patience=3600)
            except (ModelError, InputError) as error:
                log.warning(
                    "%s may still hold trained weights, so restart it before it is used: %s",
                    replica.client.url,
                    error,
                )
        with suppress(InputError):  # a server that is gone holds no adapter
            self._unload(set(self._loaded))
        if self._has_begun:  # or else the folder may be another process's
            remove(self._folder)

    def _publish(self) -> Published:
        engine = self._engine
        if not self._has_begun:
            self._has_begun = True
            self._tell([replica.clear() for replica in self._replicas])
        self._unload(self._loaded - {published.adapter for published in self._held})
        is_adapter = isinstance(engine.network.model, PeftModel)
        if not (is_adapter or engine.weights):
            return Published(engine.version)
        folder = self._folder / f"{LABEL}{engine.version}-{uuid4().hex[:8]}"
        if is_adapter:
            self._loaded.add(folder.name)
        else:
            remove(self._folder)
        engine.save(folder)
        self._held.add(published := Published(engine.version, folder, is_adapter))
        self._tell([replica.take(published) for replica in self._replicas])
        return published

    def _unload(self, names: set[str]) -> None:
        self._loaded -= names
        self._tell([replica.unload(name) for name in names for replica in self._replicas])
        for name in names:
            remove(self._folder / name)

    def _tell(self, calls: Sequence[Coroutine[Any, Any, None]]) -> None:
        tell(calls, "a sampler did not take the new weights", self._advice)


def tell(calls: Sequence[Coroutine[Any, Any, None]], failure: str, advice: str) -> None:
    """Make these calls to servers together. If one fails, raise with its cause between the two."""

    async def together() -> list[BaseException | None]:
        return await asyncio.gather(*calls, return_exceptions=True)

    for error in filter(None, threads.run(together(), patience=3600)):
        if isinstance(error, ModelError | InputError) and not isinstance(error, StopError):
            raise InputError(f"{failure}: {error}\n{advice}") from error
        raise error
