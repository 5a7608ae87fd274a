"""Gathers whichever callers are waiting into the sampler's next batch."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

from perstep.engine.sampling import Sample, Sampler
from perstep.threads import on_caller

PATIENCE = 0.2  # seconds of silence after which a caller is slow, and is never waited for again


class Batcher:
    """Waits for quick callers, so that batches are full and the same in every run."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._new: list[Sample] = []
        self._waiting: dict[Sample, tuple[object, asyncio.Future[None]]] = {}
        self._quick: set[object] = set()
        self._pump: asyncio.Task[None] | None = None
        self._news = asyncio.Event()

    @contextmanager
    def seat(self) -> Iterator[Callable[[Sample], Awaitable[None]]]:
        """Announce a caller, and yield the function with which it has its samples written."""
        self._quick.add(caller := object())
        try:
            yield partial(self._write, caller)
        finally:
            self._quick.discard(caller)
            self._news.set()

    async def _write(self, caller: object, sample: Sample) -> None:
        written = asyncio.get_running_loop().create_future()
        self._waiting[sample] = caller, written
        self._new.append(sample)
        if self._pump is None or self._pump.done():
            self._news = asyncio.Event()  # an event belongs to one loop
            self._pump = asyncio.create_task(self._run())
        self._news.set()
        await written

    async def _run(self) -> None:
        try:
            while self._waiting:
                await self._gather()
                new, self._new = self._new, []
                for sample in await on_caller(partial(self._sampler.step, new)):
                    if not (written := self._waiting.pop(sample)[1]).done():
                        written.set_result(None)
        except Exception as error:
            for _, written in self._waiting.values():
                if not written.done():
                    written.set_exception(error)
            self._new, self._waiting = [], {}
            self._sampler.reset()

    async def _gather(self) -> None:
        while away := self._quick - {caller for caller, _ in self._waiting.values()}:
            self._news.clear()
            try:
                await asyncio.wait_for(self._news.wait(), PATIENCE)
            except TimeoutError:
                self._quick -= away
