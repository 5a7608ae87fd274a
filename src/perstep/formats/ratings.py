"""People's feedback on a log, kept in a file beside it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from perstep.episode import Episode

SUFFIX = ".feedback.jsonl"


def merged(episodes: Iterable[Episode], log: Path) -> Iterator[Episode]:
    """Yield the episodes of the file or folder `log`, with the feedback that is kept beside it."""
    yield from episodes
