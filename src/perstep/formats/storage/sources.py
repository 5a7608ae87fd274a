"""Which files a source names, and opening them whatever they are wrapped in."""

import codecs
import glob
import gzip
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from perstep.core.errors import InputError

STDIN = Path("standard input")

_NOTES = re.compile(r"(licen[cs]e|readme|notice|copying)(\.(txt|md|rst))?|.*\.md", re.IGNORECASE)
_BESIDE_A_TRIAL = {"config.json", "result.json", "trial.log", "verifier"}
_WIDE = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Listing(NamedTuple):
    """The files of a source, in natural order."""

    files: list[Path]
    searched: bool = False
    """The files were found, not named, so some may not be logs."""


def listing(source: str | Path, beside: str) -> Listing:
    """List a file, a folder, a glob or `-`. Files that end in `beside` accompany a log."""
    if str(source) == "-":
        return Listing([STDIN])
    if not str(source):
        raise InputError("the log's name is empty")
    path = Path(source).expanduser()
    if path.is_dir():
        found = _below(path)
    elif path.exists() or not re.search(r"[*?[]", str(path)):
        return Listing([path])
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        found = [file for match in matches for file in _below(match)]
    found = sorted({file for file in found if not file.name.endswith(beside)}, key=_natural)
    if not (files := [file for file in found if not _is_aside(file)]):
        cause = "the folder holds no log" if path.is_dir() else "no file matches"
        raise InputError(f"{source}: {cause}")
    return Listing(files, searched=True)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that can seek, with gzip undone and UTF-16 turned into UTF-8."""
    with ExitStack() as stack:
        file = sys.stdin.buffer if path is STDIN else stack.enter_context(path.open("rb"))
        if path is STDIN or not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        if head(file, 2) == b"\x1f\x8b":
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
        if wide := [name for mark, name in _WIDE.items() if head(file, 4).startswith(mark)]:
            copy = stack.enter_context(tempfile.TemporaryFile())
            text = stack.enter_context(io.TextIOWrapper(file, wide[0], newline=""))
            copy.writelines(chunk.encode() for chunk in iter(lambda: text.read(2**20), ""))
            file = copy
        file.seek(0)
        yield file


def head(file: IO[bytes], size: int) -> bytes:
    """Return a file's first bytes, and leave it at its start."""
    file.seek(0)
    start = file.read(size)
    file.seek(0)
    return start


def _below(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "config.toml").is_file() and (path / "episodes").is_dir():
        path /= "episodes"
    inside = [entry for entry in path.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    loops = [
        entry
        for entry in inside
        if entry.is_symlink() and path.resolve().is_relative_to(entry.resolve())
    ]
    return [file for entry in inside if entry not in loops for file in _below(entry)]


def _is_aside(file: Path) -> bool:
    """A licence or a note; or, in a Harbor trial, anything but the trajectory."""
    for part in (file, *file.parents):
        if part.name == "agent" and (part / "trajectory.json").is_file():
            return not re.fullmatch(r"trajectory(\.cont-[0-9]+)?\.json", file.name)
        if part.name in _BESIDE_A_TRIAL and (part.parent / "agent/trajectory.json").is_file():
            return True
    return bool(_NOTES.fullmatch(file.name))


def _natural(path: Path) -> list[list[str | int]]:
    """Sort 2 before 10."""
    split = [re.split(r"([0-9]+)", part) for part in path.parts]
    return [[int(word) if i % 2 else word for i, word in enumerate(words)] for words in split]
