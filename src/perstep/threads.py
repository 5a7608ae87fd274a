"""Moving calls between the event loop and plain threads.

Episodes run on an event loop in the background. The model runs on the thread that started them,
where Ctrl-C arrives and torch has its pool of workers. Each blocking environment has its own.
"""

import asyncio
import ctypes
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class Inbox:
    """Calls that wait for one thread to make them."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    async def call(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._calls.put((function, future))
        return await asyncio.wrap_future(future)

    def serve(self) -> None:
        """Make the calls, on this thread, until `close`."""
        for function, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

    def close(self) -> None:
        self._calls.put(None)


class Worker(Inbox):
    """An inbox with a thread of its own, which never holds up the end of the process."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with suppress(_Abandoned):
            self.serve()

    def abandon(self) -> None:
        """Stop the call in progress at its next line of Python, so that it hogs no core."""
        thread = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Abandoned))


class _Abandoned(BaseException):
    pass


_caller: ContextVar[Inbox] = ContextVar("caller")


async def on_caller(function: Callable[[], T]) -> T:
    """Call `function` on the thread that is waiting in `run`."""
    return await _caller.get().call(function)


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine in the background and serve its `on_caller` calls. Works in notebooks."""
    inbox = Inbox()
    started: Future[asyncio.Task[T]] = Future()

    async def main() -> None:
        _caller.set(inbox)
        started.set_result(task := asyncio.create_task(coroutine))
        await asyncio.wait([task])
        inbox.close()

    Thread(target=asyncio.run, args=[main()], daemon=True).start()
    task = started.result()
    try:
        inbox.serve()
    except BaseException:
        with suppress(RuntimeError):  # the loop has just ended by itself
            task.get_loop().call_soon_threadsafe(task.cancel)
        raise
    return task.result()
