"""Signals, and the process groups that a test has started, as Linux's /proc shows them."""

import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def usual_signals():
    """Take signals as a command in a terminal does. A background job ignores SIGINT."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _living():
    """Yield the id of each process that has not ended, its parent's and its group's."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, group = path.read_text().rpartition(")")[2].split()[:3]
            if state != "Z":
                yield int(path.parent.name), int(parent), int(group)


def members(group):
    return [pid for pid, _, own in _living() if own == group]


def server_of(parent, other_than=None):
    """Return the id and the group of the vLLM that this process has started, if there is one."""
    for pid, own_parent, group in _living():
        if own_parent != parent or pid == other_than:
            continue
        with suppress(OSError):
            if b"--uds" in Path(f"/proc/{pid}/cmdline").read_bytes():
                return pid, group
    return None


def eventually(condition, seconds=600):
    """Return the condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value
