"""The limit that an environment puts on one reply. It takes the place of a policy's default."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_requested: ContextVar[int | None] = ContextVar("requested_tokens", default=None)


@contextmanager
def requesting_tokens(limit: int | None) -> Iterator[None]:
    """Hold for the policy that acts within this block, through whatever wraps it."""
    before = _requested.set(limit)
    try:
        yield
    finally:
        _requested.reset(before)


def requested_tokens() -> int | None:
    return _requested.get()
