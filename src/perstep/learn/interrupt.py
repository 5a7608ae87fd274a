"""Ctrl-C: once to stop at the next clean point, twice to stop now."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from perstep.console import stderr


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets. The second raises `KeyboardInterrupt`."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        stderr.print("Stopping after this update. Press Ctrl-C again to stop now.")

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, previous)
