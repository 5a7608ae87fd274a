"""Opening a helper model by name, and asking it many things at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from threading import Lock
from typing import TypeVar

from perstep.core import threads
from perstep.core.console import progress
from perstep.core.errors import needs_extras
from perstep.core.protocols import Chat
from perstep.core.settings import FormatSettings, ModelSettings, warn_if_reward
from perstep.models.server import is_server

T = TypeVar("T")
R = TypeVar("R")

WIDTH = 64
_opening = Lock()
_remembering = ContextVar("remembering", default=False)


def open_chat(model: str, settings: FormatSettings | None = None) -> Chat:
    """Return the model at a server's URL, or a frozen local one. Each is opened once."""
    chat_format = settings.format() if settings else FormatSettings()
    with _opening:
        return _reach(model, chat_format) if is_server(model) else _open(model, chat_format)


@contextmanager
def remembering() -> Iterator[None]:
    """Within this block, servers' answers are kept on disk, and never paid for twice.

    That suits a judge. A simulated user is part of the episode, and must be drawn afresh.
    """
    before = _remembering.set(True)
    try:
        yield
    finally:
        _remembering.reset(before)


def ask_each(ask: Callable[[T], Awaitable[R]], items: Sequence[T], label: str) -> list[R]:
    """Await `ask` for every item, many at a time and `remembering`, from code that is not async."""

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

    with progress(label, len(items)) as advance, remembering():
        return threads.run(every(), patience=600)


@cache
def _reach(url: str, chat_format: FormatSettings) -> Chat:
    from perstep.models.server.client import connect
    from perstep.models.server.helper import ServerChat

    return ServerChat(connect(url), _remembering.get, chat_format)


@lru_cache(maxsize=4)
def _open(model: str, chat_format: FormatSettings) -> Chat:
    with needs_extras():
        from perstep.engine.core import Engine
        from perstep.models.local_chat import LocalChat
    engine = Engine.load(ModelSettings(model=model, **chat_format.model_dump()))
    warn_if_reward(model, engine.readout)
    return LocalChat(engine)
