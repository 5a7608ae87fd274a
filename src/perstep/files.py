"""Reading files with exact errors, and writes that a crash cannot leave half done."""

import codecs
import os
import shutil
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from perstep.errors import InputError, log

MAX_LINE_BYTES = 256 * 2**20


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the number and value of each line that is not blank.

    A last line that stops in mid-value, as a killed writer leaves it, is reported and skipped.
    """
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    with file:
        for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(raw) > MAX_LINE_BYTES:
                raise InputError(f"{path}, line {number}: longer than {MAX_LINE_BYTES:,} bytes")
            if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise InputError(f"{path}: the file is UTF-16; save it as UTF-8")
            if not (line := raw.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                value = from_json(line)
            except ValueError as error:
                if number > 1 and not raw.endswith(b"\n") and str(error).startswith("EOF"):
                    log.warning(f"{path}, line {number}: the last line is cut short; skipped it")
                    return
                cause = str(error).replace("line 1 ", "")
                hint = "; each line must be complete, as in JSON Lines" * (line in (b"[", b"{"))
                raise InputError(f"{path}, line {number}: not valid JSON: {cause}{hint}") from error
            yield number, value


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Replace `path` with these lines, all or nothing."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file")
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, which then takes the place of `path`."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # such as /dev/stdout
        yield path
        return
    path = path.resolve()
    draft, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("new", "old"))
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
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


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
