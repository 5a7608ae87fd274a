"""When the answers of servers are kept on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_caching = ContextVar("caching", default=False)


is_caching = _caching.get


@contextmanager
def caching() -> Iterator[None]:
    """Within this block, servers' answers are kept on disk, and never paid for twice.

    That suits a judge. A simulated user is part of the episode, and must be drawn afresh.
    """
    before = _caching.set(True)
    try:
        yield
    finally:
        _caching.reset(before)
