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
    """`result` gets what the function returns, or an `EnvError` for what it raises."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._worker = Worker()
        self._cancel: Callable[[], object] = lambda: None
        self.result = asyncio.ensure_future(self._worker.call(lambda: self._run(function)))

    async def stop(self) -> None:
        """Cancel it. If it goes on, interrupt it at its next line of Python."""
        try:
            if not self.result.done():
                with suppress(RuntimeError):  # its loop has just closed
                    self._cancel()
                await asyncio.wait([self.result], timeout=GRACE)
        finally:
            if self.result.cancel():
                self._worker.abandon()
            else:
                self.result.exception()  # which asyncio would report if it went unread
                self._worker.close()

    def _run(self, function: Callable[[], Any]) -> Any:
        try:
            result = function()
            return asyncio.run(self._await(result)) if inspect.isawaitable(result) else result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise EnvError(f"the agent raised {describe(error)}") from error

    async def _await(self, result: Awaitable[Any]) -> Any:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
        return await result
