"""Keeping the branches of one search in step, so that timing decides nothing."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import TypeAlias

Tick: TypeAlias = Callable[[], Awaitable[None]]

SETTLING = 24  # turns of the event loop, in which a strategy gets to make its next requests


class Lockstep:
    """A job waits at each tick until all the others do too. They go on in the order of joining."""

    def __init__(self) -> None:
        self._numbers, self._jobs, self._changes = count(), 0, 0
        self._waiting: dict[tuple[bool, int], asyncio.Future[None]] = {}

    @contextmanager
    def job(self, *, alone: bool = False) -> Iterator[Tick]:
        """Yield a job's tick. Nothing runs beside a job that is `alone`."""
        self._jobs += 1
        try:
            yield partial(self._wait, (not alone, next(self._numbers)))
        finally:
            self._jobs -= 1
            self._changed()

    async def drain(self) -> None:
        """Wait until no job is left."""
        with self.job() as tick:
            while self._jobs > 1:
                await tick()

    async def _wait(self, place: tuple[bool, int]) -> None:
        self._waiting[place] = turn = asyncio.get_running_loop().create_future()
        self._changed()
        try:
            await turn
        finally:
            self._waiting.pop(place, None)

    def _changed(self) -> None:
        self._changes += 1
        self._release(self._changes, SETTLING)

    def _release(self, changes: int, patience: int) -> None:
        if changes != self._changes or not 0 < self._jobs <= len(self._waiting):
            return
        if patience:
            asyncio.get_running_loop().call_soon(self._release, changes, patience - 1)
            return
        places = sorted(self._waiting)
        for place in places if places[0][0] else places[:1]:
            if not (turn := self._waiting.pop(place)).done():
                turn.set_result(None)
