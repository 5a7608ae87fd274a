"""Which files a source names."""

import glob
import re
from pathlib import Path
from typing import NamedTuple

from perstep.core.decoding import STDIN
from perstep.core.errors import InputError

_NOTES = re.compile(r"(licen[cs]e|readme|notice|copying)(\.(txt|md|rst))?|.*\.md", re.IGNORECASE)
_BESIDE_A_TRIAL = {"config.json", "result.json", "trial.log", "verifier"}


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
