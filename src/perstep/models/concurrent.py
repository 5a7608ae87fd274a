"""Asking a model many things at once."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from perstep.core import threads
from perstep.core.console import progress
from perstep.models.caching import caching

T = TypeVar("T")
R = TypeVar("R")

WIDTH = 64


async def gather_each(ask: Callable[[T], Awaitable[R]], items: Sequence[T], label: str) -> list[R]:
    """Await `ask` for every item, many at a time, with a progress bar."""
    room = asyncio.Semaphore(WIDTH)

    async def one(item: T) -> R:
        async with room:
            result = await ask(item)
        advance()
        return result

    with progress(label, len(items)) as advance:
        return await gather_or_cancel(map(one, items))


async def gather_or_cancel(calls: Iterable[Awaitable[R]]) -> list[R]:
    """Await all the calls together. If one fails, the others are cancelled, and cost no more."""
    running = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()


def wait_for(work: Coroutine[Any, Any, R]) -> R:
    """Return the result of calls to models, in code that is not async. Servers' are cached."""
    with caching():
        return threads.run(work, patience=600)


def ask_each(ask: Callable[[T], Awaitable[R]], items: Sequence[T], label: str) -> list[R]:
    """Do as `gather_each` does, in code that is not async."""
    return wait_for(gather_each(ask, items, label))
