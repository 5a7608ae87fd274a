"""Reading files with exact errors, and writes that a crash cannot leave half done."""

import codecs
import io
import os
import re
import shutil
import stat
import sys
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

from pydantic_core import from_json

from perstep.core.decoding import head, naming, opened
from perstep.core.errors import InputError, log

Like: TypeAlias = Path | Sequence[Path] | None
"""The files that a copy is made from."""

MAX_LINE_BYTES = 256 * 2**20

_ESCAPES = re.compile(rb"(?i)(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w")


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the number and value of each line that is not blank."""
    with naming(path), opened(path) as file:
        for number, value in parsed_lines(file, path):
            if isinstance(value, ValueError):
                raise InputError(f"{path}, line {number}: {value}")
            yield number, value


def parsed_lines(file: IO[bytes], path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value, or in the value's place a `ValueError` that says why not.

    A last line that stops in mid-value, as a killed writer leaves it, is reported and skipped.
    """
    lines = iter(lambda: file.readline(MAX_LINE_BYTES + 1), b"")
    for number, raw in enumerate(lines, 1):
        if len(raw) > MAX_LINE_BYTES:
            yield number, ValueError(f"longer than {MAX_LINE_BYTES:,} bytes")
            while raw and not raw.endswith(b"\n"):
                raw = next(lines, b"")
        elif line := raw.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0\x1a\x1e"):
            try:
                value = parse_json(line)
            except ValueError as error:
                if number > 1 and str(error).startswith("EOF") and _ends(file):
                    log.warning(f"{path}, line {number}: the last line is cut short; skipped it")
                    return
                hint = "; each line must be complete, as in JSON Lines" * (line in (b"[", b"{"))
                value = ValueError(f"not valid JSON: {str(error).replace('line 1 ', '')}{hint}")
            yield number, value


def parse_json(text: bytes) -> Any:
    """Parse up to 200 levels of JSON. Half a surrogate pair, as in a cut emoji, is spelled out."""
    try:
        return from_json(text)
    except ValueError:
        if (mended := _ESCAPES.sub(lambda found: found[1] or b"\\" + found[0], text)) != text:
            return parse_json(mended)
        try:
            text.decode()
        except UnicodeDecodeError as error:
            if error.end < len(text):
                raise ValueError(f"byte {error.start + 1} is not UTF-8; save it as UTF-8") from None
        raise


def _ends(file: IO[bytes]) -> bool:
    """Say whether only blank space is left."""
    rest = head(file, 4096)
    return len(rest) < 4096 and not rest.strip()


def read_bytes(path: Path) -> bytes:
    """Return a file's text in UTF-8, which is not checked."""
    with naming(path), opened(path) as file:
        return file.read()


def read_text(path: Path, longest: int | None = None) -> str:
    """Return a file's text, of at most `longest` characters, with each line ending as in Unix."""
    with naming(path), opened(path) as file, io.TextIOWrapper(file, "utf-8") as decoded:
        text = decoded.read(longest and longest + 1)
    if longest and len(text) > longest:
        raise InputError(f"{path}: longer than {longest:,} characters")
    return text


def read_json(path: Path) -> Any:
    text = read_bytes(path)
    try:
        return parse_json(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error


def write_lines(path: Path, lines: Iterable[str], *, like: Like = None) -> None:
    """Replace `path` with these lines, all or nothing."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file")
    with (
        replacing(path, like=like) as draft,
        draft.open("w", encoding="utf-8", newline="\n") as file,
    ):
        file.writelines(f"{line}\n" for line in lines)


@contextmanager
def replacing(path: Path, *, like: Like = None) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, which then takes the place of `path`.

    A file is no more readable than the one that it replaces, or than those that it is `like`.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):  # such as /dev/stdout
        yield path
        return
    path = path.resolve()
    draft, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("new", "old"))
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        if like or path.is_file():
            draft.touch(_allowed(draft, [path, *_each(like)]) & 0o666)
        yield draft
        for written in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        if draft.is_dir() and path.is_dir():  # a folder cannot be renamed over another
            remove(old)
            path.rename(old)
        draft.replace(path)
        remove(old)
    finally:
        remove(draft)


def make_folder(path: Path, *, like: Like = None) -> None:
    """Make a folder, or narrow one, so that it is no more readable than those that it is `like`."""
    path.mkdir(parents=True, exist_ok=True)
    mode = stat.S_IMODE(path.stat().st_mode)
    if excess := mode & 0o777 & ~_allowed(path / "file", _each(like)):
        path.chmod(mode ^ excess)


def touch(path: Path, *, like: Like) -> None:
    """Make a file, or narrow one, so that it is no more readable than those that it is `like`."""
    allowed = _allowed(path, _each(like))
    path.touch(allowed & 0o666)
    if (mode := stat.S_IMODE(path.stat().st_mode)) & ~allowed:
        with suppress(PermissionError):  # only its owner can
            path.chmod(mode & allowed)


def _each(like: Like) -> Sequence[Path]:
    return [like] if isinstance(like, Path) else like or ()


def _allowed(copy: Path, sources: Iterable[Path]) -> int:
    """Return the permissions that a new file may have: none for those whom a source keeps out."""
    if sys.platform == "win32":
        return 0o777
    folder, allowed = copy.parent.stat(), 0o777
    inherits_group = folder.st_mode & stat.S_ISGID or sys.platform == "darwin"
    group = folder.st_gid if inherits_group else os.getegid()
    for source in (path.stat() for path in sources if path.is_file() or path.is_dir()):
        if not source.st_mode & stat.S_IROTH:
            is_shared = source.st_mode & stat.S_IRGRP and source.st_gid == group
            allowed &= 0o770 if is_shared else 0o700
    return allowed


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    """Return a folder for what is slow to make again, and safe to delete."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(home, "perstep", name)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
