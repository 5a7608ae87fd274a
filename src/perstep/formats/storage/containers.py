"""From a file to its records. The kind of file is told by its content, never by its name."""

import codecs
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from perstep.core import files
from perstep.core.decoding import UNREADABLE, head, opened
from perstep.core.errors import log
from perstep.formats.records import Faults, Record
from perstep.formats.storage import tables
from perstep.formats.storage.json_stream import json_values

_JSON = re.compile(rb"\s*(\x1e?\{|\[\s*([\[{\]]|$)|[^\n]*\n\s*\{\"|$)")


def records(path: Path, faults: Faults) -> Iterator[Record]:
    """Yield a file's records. One that cannot be parsed has a `ValueError` for its value."""
    where = ""
    try:
        with opened(path) as file:
            for where, array, value in _contents(file, path):
                yield Record(value, path, where, array, faults)
    except EOFError as error:
        if where:
            log.warning(f"{path}: the gzip file is cut short after {where}; kept what is whole")
        else:
            yield Record(ValueError(error), path, "", 0, faults)
    except UNREADABLE as error:
        yield Record(ValueError(getattr(error, "strerror", None) or error), path, "", 0, faults)


def _contents(file: IO[bytes], path: Path) -> Iterator[tuple[str, int, Any]]:
    start = head(file, 4)
    if start == b"PAR1":
        yield from ((where, 0, row) for where, row in tables.parquet_rows(file))
    elif start == b"PK\x03\x04":
        yield from ((where, 0, value) for where, value in _members(file))
    else:
        first, second = _first_lines(file)
        if not _JSON.match(first + b"\n" + second):
            yield from ((where, 0, row) for where, row in tables.csv_rows(file))
        elif _are_lines(first, second):
            for line, value in files.parsed_lines(file, path):
                is_array = isinstance(value, list)
                for item in value if is_array else [value]:
                    yield f"line {line}", line * is_array, item
        else:
            yield from _flattened(json_values(file, path))


def _flattened(values: Iterator[tuple[str, int, Any]]) -> Iterator[tuple[str, int, Any]]:
    """Read an array of arrays as so many arrays, each with a number of its own."""
    for number, (where, array, value) in enumerate(values, 1):
        if isinstance(value, list):
            yield from ((where, -number, item) for item in value)
        else:
            yield where, array, value


def _first_lines(file: IO[bytes]) -> tuple[bytes, bytes]:
    """Return the first two lines that are not blank. Of a long array, only its start is read."""
    place, start = file.tell(), head(file, 64).lstrip()
    limit = 2**20 if start.startswith(b"[") else files.MAX_LINE_BYTES
    lines = (line.removeprefix(codecs.BOM_UTF8) for line in iter(lambda: file.readline(limit), b""))
    filled = filter(bytes.strip, lines)
    first, second = start, b""
    with suppress(EOFError):  # a gzip file that was cut short
        first = next(filled, b"")
        second = next(filled, b"") if first.endswith(b"\n") else b""
    file.seek(place)
    return first.strip(), second.rstrip()


def _are_lines(first: bytes, second: bytes) -> bool:
    if first.startswith(b"["):
        return first.endswith(b"]") and second.startswith(b"[")
    if first.endswith(b"}"):
        return bool(second)
    return second.startswith(b"{") and not first.endswith(b"[")


def _members(file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    """Read Inspect's `.eval` archive as a series of logs, each with the header and one sample."""
    if sys.version_info >= (3, 14):
        import zipfile
    else:
        from backports.zstd import zipfile

    def member(name: str) -> Any:
        with archive.open(name) as opened_member:
            content = opened_member.read(files.MAX_LINE_BYTES + 1)
        if len(content) > files.MAX_LINE_BYTES:
            raise ValueError(f"longer than {files.MAX_LINE_BYTES:,} bytes")
        return files.parse_json(content)

    damaged = Exception  # each compression method has errors of its own
    try:
        archive = zipfile.ZipFile(file)
        names = list(dict.fromkeys(archive.namelist()))
        if not (headers := [n for n in ("header.json", "_journal/start.json") if n in names]):
            yield "", tables.NotALog("a zip archive that is not an Inspect log; unpack it first")
            return
        header = {"eval": member(headers[0])["eval"]}
    except damaged as error:
        yield "", ValueError(f"the zip archive is damaged: {error}")
        return
    for name in names:
        if name.startswith("samples/") and name.endswith(".json"):
            place = repr(name)
            try:
                yield place, header | {"samples": [member(name)]}
            except damaged as error:
                yield place, ValueError(error)
