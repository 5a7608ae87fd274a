"""When the answers of servers are kept on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_caching: ContextVar[bool | None] = ContextVar("caching", default=None)


def is_caching() -> bool:
    return bool(_caching.get())


@contextmanager
def caching(enabled: bool = True) -> Iterator[None]:
    """Within this block, servers' answers are kept on disk, and never paid for twice.

    That suits a judge. A simulated user is part of the episode, and must be drawn afresh.
    A block that turns it off holds for all the blocks within it.
    """
    before = _caching.set(enabled and _caching.get() is not False)
    try:
        yield
    finally:
        _caching.reset(before)
