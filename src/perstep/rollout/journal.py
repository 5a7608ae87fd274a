"""A log that grows as episodes end, so that a killed run can go on."""

import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from perstep.episode import Episode
from perstep.errors import InputError
from perstep.files import parse_json
from perstep.formats import native

Ended = dict[str | None, Episode]


def require_free(path: Path) -> None:
    if path.is_dir() or (path.is_file() and path.stat().st_size):
        advice = "" if path.is_dir() else ", or add --resume to finish it"
        raise InputError(
            f"{path} already exists, and is never overwritten: choose another --out{advice}"
        )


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


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep a second run out of a log. The lock ends with the process, however that ends."""
    if sys.platform == "win32" or (path.exists() and not path.is_file()):
        yield
        return
    import fcntl

    lock = path.resolve().with_name(f".{path.resolve().name}.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {path}") from None
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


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
