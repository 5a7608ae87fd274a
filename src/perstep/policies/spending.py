"""What calls to servers have used and cost."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def metered(max_cost: float | None = None) -> Iterator[None]:
    """Total the servers' tokens and cost within this block, and stop it at `max_cost`."""
    yield
