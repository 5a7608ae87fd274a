"""Opening a helper model by name, and asking it many things at once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from threading import Lock
from typing import TypeVar

from perstep import threads
from perstep.console import progress
from perstep.errors import needs_extras
from perstep.parts import Chat
from perstep.settings import ModelSettings

T = TypeVar("T")
R = TypeVar("R")

WIDTH = 64
_opening = Lock()


def open_chat(model: str) -> Chat:
    """Return the model at a server's URL, or a frozen local one. Each is opened once."""
    with _opening:
        return _open(model)


def ask_each(ask: Callable[[T], Awaitable[R]], items: Sequence[T], label: str) -> list[R]:
    """Await `ask` for every item, many at a time, from code that is not async."""

    async def every() -> list[R]:
        room = asyncio.Semaphore(WIDTH)

        async def one(item: T) -> R:
            async with room:
                result = await ask(item)
            advance()
            return result

        running = [asyncio.create_task(one(item)) for item in items]
        try:
            return await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()

    with progress(label, len(items)) as advance:
        return threads.run(every(), patience=600)


@lru_cache(maxsize=4)
def _open(model: str) -> Chat:
    with needs_extras():
        from perstep.engine.core import Engine
        from perstep.policies.local_chat import LocalChat
    return LocalChat(Engine.load(ModelSettings(model=model)))
