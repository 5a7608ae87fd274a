"""A user's agent, running on a thread and an event loop of its own so that it may block."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from perstep.core.loading import describe
from perstep.core.threads import Worker
from perstep.rollout.environment import EnvError

GRACE = 2.0  # seconds that a program gets to clean up before it is interrupted


class Program:
    """A function, plain or async, to call once."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._cancel: Callable[[], object] = lambda: None

    async def run(self) -> Any:
        """Return its result. If this is cancelled, so is it, and then interrupted if it goes on."""
        worker = Worker()
        result = asyncio.ensure_future(worker.call(self._run))
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            with suppress(RuntimeError):  # its loop has just closed
                self._cancel()
            await asyncio.wait([result], timeout=GRACE)
            raise
        finally:
            if result.cancel():
                worker.abandon()
            else:
                result.exception()  # which asyncio would report if it went unread
                worker.close()

    def _run(self) -> Any:
        try:
            result = self._function()
            return asyncio.run(self._await(result)) if inspect.isawaitable(result) else result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise EnvError(f"the agent raised {describe(error)}") from error

    async def _await(self, result: Awaitable[Any]) -> Any:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
        return await result
