"""A command's outputs: none replaces what exists unasked, and each has one writer.

A lock lies beside its file, or in its folder, so that other users and machines see it too. It ends
with its process, however that ends.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from perstep.core.errors import InputError
from perstep.core.files import Like, make_folder

FOLDER_LOCK = ".perstep-lock"


@contextmanager
def claim(path: Path, *, force: bool = False, appends: bool = False) -> Iterator[None]:
    """Own a file within the block. Take it before the work, so that a refusal costs nothing.

    A file that holds anything is refused, unless `force` allows replacing it or the writer
    `appends` to it. A device such as /dev/stdout belongs to nobody.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file")
    if path.exists() and not path.is_file():
        yield
        return
    with _locked(_lock_beside(path), path):
        if path.exists():
            for folder in path.resolve().parents:
                _require_idle(folder / FOLDER_LOCK, folder)
            if path.stat().st_size and not (force or appends):
                raise InputError(f"{path} already exists: choose another --out, or give --force")
        yield


@contextmanager
def claim_folder(path: Path, *, like: Like = None) -> Iterator[None]:
    """Own a folder within the block, and with it the files that it holds."""
    if path.resolve().name:
        _require_idle(_lock_beside(path), path)
    with _locked(path / FOLDER_LOCK, path):
        make_folder(path, like=like)
        yield


def _lock_beside(path: Path) -> Path:
    real = path.resolve()
    return real.with_name(f".{real.name}.lock")


def _require_idle(lock: Path, output: Path) -> None:
    if lock.exists():
        with _locked(lock, output):
            pass


@contextmanager
def _locked(lock: Path, output: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock).acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another command is writing {output}: choose another --out") from error
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no open file
                lock.unlink()
