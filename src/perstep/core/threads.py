"""Moving calls between the event loop and plain threads.

Episodes run on an event loop in the background. The model runs on the thread that started them,
where Ctrl-C arrives and torch has its pool of workers. Each blocking environment has its own.
"""

import asyncio
import ctypes
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any, TypeVar

T = TypeVar("T")


class Inbox:
    """Calls that wait for one thread to make them."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    async def call(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(function))

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((function, future))
        return future

    def serve(self, timeout: float | None = None) -> bool:
        """Make the calls on this thread. Return True on `close`, or False if none comes in time."""
        with suppress(Empty):
            for function, future in iter(lambda: self._calls.get(timeout=timeout), None):
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except Exception as error:
                        future.set_exception(error)
            return True
        return False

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
        if self._thread.is_alive():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Abandoned))
        self.close()


class _Abandoned(BaseException):
    pass


_caller: ContextVar[Inbox] = ContextVar("caller")


async def on_caller(function: Callable[[], T]) -> T:
    """Call `function` on the thread that is waiting in `run`, in the present context."""
    return await _caller.get().call(partial(copy_context().run, function))


host: ContextVar[Inbox | None] = ContextVar("host", default=None)
"""The inbox of the thread that started the work, where `run` is called on another."""


async def on_main(function: Callable[[], T]) -> T:
    """Call `function` on the thread that started the work, which alone can set signal handlers."""
    return await (host.get() or _caller.get()).call(partial(copy_context().run, function))


_is_aside = ContextVar("is_aside", default=False)


async def aside(function: Callable[[], T]) -> T:
    """Call blocking code on a thread of its own. What it passes to `run` joins the present work."""
    context, worker = copy_context(), Worker()
    context.run(_is_aside.set, True)
    try:
        return await worker.call(partial(context.run, function))
    finally:
        worker.close()


async def _rejoined(coroutine: Coroutine[Any, Any, T]) -> T:
    _is_aside.set(False)
    return await coroutine


class LoopBlockedError(Exception):
    """Some coroutine has kept the event loop to itself."""


def run(coroutine: Coroutine[Any, Any, T], patience: float) -> T:
    """Run a coroutine in the background and serve its `on_caller` calls. Works in notebooks."""
    if _is_aside.get():
        return asyncio.run_coroutine_threadsafe(_rejoined(coroutine), _loop()).result()
    inbox, loop, alive = Inbox(), _loop(), Event()

    async def main() -> T:
        _caller.set(inbox)
        return await coroutine

    work = asyncio.run_coroutine_threadsafe(main(), loop)
    work.add_done_callback(lambda _: inbox.close())
    try:
        alive.set()
        while not inbox.serve(timeout=patience):
            if not alive.is_set():
                _loop.cache_clear()
                raise LoopBlockedError
            alive.clear()
            loop.call_soon_threadsafe(alive.set)
        return work.result()
    finally:
        work.cancel()


def new_loop() -> asyncio.AbstractEventLoop:
    """Start an event loop on a thread that never holds up the end of the process."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


_loop = cache(new_loop)  # one, since a user's clients and locks belong to the first that they meet
