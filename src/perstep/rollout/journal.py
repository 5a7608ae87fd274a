"""A log that grows as episodes end, so that a killed run can go on."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.files import parse_json
from perstep.formats import native
from perstep.models.ledger import LEDGER

Ended = dict[str | None, Episode]


def require_free(path: Path) -> None:
    """Refuse a log that exists, with the advice that only a run can give."""
    if path.is_file() and path.stat().st_size:
        raise InputError(
            f"{path} already exists: choose another --out, or give --resume to finish it "
            "or --force to replace it"
        )


def ledger_of(path: Path) -> Path | None:
    """Return where a log's spending is kept until it is finished. A stream cannot be resumed."""
    if path.exists() and not path.is_file():
        return None
    return path.resolve().with_name(f".{path.resolve().name}{LEDGER}")


def read(path: Path) -> list[Episode]:
    """Return the episodes that an earlier start left, if there was one."""
    return list(native.read(path)) if path.exists() and not _is_blank(path) else []


def owner(name: str | None, ids: Container[str]) -> str | None:
    """Return the one of `ids` that is this id, or under which a search made it."""
    while name and name not in ids:
        name = name.rpartition("/")[0]
    return name or None


def in_order(ended: Ended, ids: Sequence[str]) -> list[Episode]:
    """Return the episodes in the order of `ids`, each after the tree of its search."""
    places = {name: place for place, name in enumerate(ids)}
    return sorted(ended.values(), key=lambda e: places[str(owner(e.id, places))])


@contextmanager
def appending(path: Path, ids: Sequence[str], ended: Ended) -> Iterator[Callable[[Episode], None]]:
    """Yield what adds an episode to `ended` and to the log. Afterwards the log is put in order."""

    def rewrite() -> None:
        native.write(in_order(ended, ids), path)

    def add(episode: Episode) -> None:
        with writing:
            if not file.closed:
                ended[episode.id] = episode
                file.write(f"{native.encode(episode)}\n".encode())
                file.flush()

    is_stream, writing = path.exists() and not path.is_file(), Lock()
    if not is_stream:
        rewrite()
    with path.open("ab") as file:
        try:
            yield add
        finally:
            with writing:
                file.close()
            if not is_stream:
                rewrite() if ended else path.unlink(missing_ok=True)


def _is_blank(path: Path) -> bool:
    """Say whether a run was killed before its first line was whole."""
    if not path.is_file():
        return not path.is_dir()
    with path.open("rb") as file:
        first = file.readline()
    if first.endswith(b"\n") or not first.startswith(b'{"format":'):
        return not first
    try:
        parse_json(first)
    except ValueError:
        return True
    return False
