"""Looking at a process group that a test has started, through Linux's /proc."""

import time
from contextlib import suppress
from pathlib import Path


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
