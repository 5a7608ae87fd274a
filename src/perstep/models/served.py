"""A model in training that servers sample from. The template and the ids are still ours."""

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4
from weakref import WeakSet

import numpy as np
from peft import PeftModel

from perstep.core import threads
from perstep.core.errors import InputError
from perstep.core.files import remove
from perstep.core.protocols import ModelError
from perstep.core.settings import PolicySettings
from perstep.engine.core import Engine
from perstep.engine.sampling import Sample
from perstep.engine.tree import Ids
from perstep.models.rendering.renderer import Renderer
from perstep.models.server.sampling import Draw, Vllm
from perstep.models.server.token_choices import AT_ONCE
from perstep.models.token_model import TokenModel, Write


@dataclass(frozen=True, eq=False)
class Published:
    """Weights that the servers have: as an adapter, or as their model's own."""

    version: int
    adapter: str | None


class ServedModel(TokenModel):
    """An episode stays with one server, which has its earlier turns in its cache."""

    def __init__(
        self,
        renderer: Renderer,
        room: int,
        settings: PolicySettings,
        servers: Sequence[Vllm],
        weights: Published,
    ) -> None:
        super().__init__(renderer, room, settings)
        self._servers, self._adapter, self._version = servers, weights.adapter, weights.version

    @property
    def version(self) -> int:
        return self._version

    @contextmanager
    def _seat(self) -> Iterator[Write]:
        yield self._write

    async def _write(self, sample: Sample) -> None:
        server = self._servers[sample.seed[0] % len(self._servers)]
        while not sample.done:
            ids = sample.context + sample.action
            if allowed := sample.next_ids():
                sample.choose(await self._among(server, ids, allowed, sample.temperature))
                continue
            left, seed = sample.max_tokens - len(sample.action), int(sample.rng.integers(2**31))
            stop = () if self.renderer.thinks else self._settings.stop  # it would end a thought
            draw = Draw(left, sample.temperature, seed, self.stop_ids, stop, sample.top_p)
            for token, logprob in await server.write(self._adapter, ids, draw):
                if not sample.done:
                    sample.append(token, logprob)

    async def _among(
        self, server: Vllm, ids: Ids, allowed: Ids, temperature: float
    ) -> dict[int, float]:
        """Return the softmax over the allowed ids, whatever the server does to its log-probs."""
        found: dict[int, float] = {}
        for start in range(0, len(allowed), AT_ONCE):
            some = allowed[start : start + AT_ONCE]
            found |= await server.logprobs(self._adapter, ids, some)
        if not found.keys() >= set(allowed):
            raise ModelError(f"{server.server.url} gave no log-probs for the choices: update it")
        scores = np.array([found[token] for token in allowed]) / temperature
        return dict(zip(allowed, (scores - np.logaddexp.reduce(scores)).tolist(), strict=True))


class Publisher:
    """Hands an engine's weights to the servers, through a folder that they can all read.

    Each adapter has a name that was never used, or a server would answer from the cache of the old
    one. It is unloaded once nothing holds its `Published`.
    """

    def __init__(self, engine: Engine, servers: Sequence[Vllm], folder: Path) -> None:
        self._engine, self._servers, self._folder = engine, servers, folder.resolve()
        self._held, self._loaded = WeakSet[Published](), set[str]()

    def __call__(self) -> Published:
        engine, name = self._engine, f"perstep-{self._engine.version}-{uuid4().hex[:8]}"
        self._unload(self._loaded - {published.adapter for published in self._held})
        if isinstance(engine.network.model, PeftModel):
            engine.save(self._folder / name)
            self._loaded.add(name)
            self._tell([server.load(name, self._folder / name) for server in self._servers])
        elif engine.weights:
            remove(self._folder)
            engine.save(self._folder / name)
            self._tell([server.reload(self._folder / name) for server in self._servers])
        self._held.add(published := Published(engine.version, name if self._loaded else None))
        return published

    def close(self) -> None:
        with suppress(InputError):  # a server that is gone holds nothing
            self._unload(set(self._loaded))
        remove(self._folder)

    def _unload(self, names: set[str]) -> None:
        self._loaded -= names
        self._tell([server.unload(name) for name in names for server in self._servers])
        for name in names:
            remove(self._folder / name)

    def _tell(self, calls: Sequence[Coroutine[Any, Any, None]]) -> None:
        async def together() -> None:
            await asyncio.gather(*calls)

        try:
            threads.run(together(), patience=3600)
        except (ModelError, InputError) as error:
            raise InputError(
                f"a sampler did not take the new weights: {error}\nIt must read {self._folder}, "
                "and be started as `perstep docs scaling` says."
            ) from error
