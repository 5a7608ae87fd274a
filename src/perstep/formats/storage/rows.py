"""The rows of a user's data, such as tasks or a corpus. Unlike a log's, no cell is interpreted."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from perstep.core.decoding import head, naming, opened
from perstep.core.errors import InputError, log
from perstep.core.files import parse_json, parsed_lines
from perstep.formats.storage import delimited, hub
from perstep.formats.storage.tables import parquet_rows


def values_in(source: str | Path) -> Iterator[Any]:
    """Yield the rows of a file, or of a data set: `name`, `name:split` or `name:subset:split`."""
    path = Path(source).expanduser()
    if path.is_dir() or not path.exists():
        yield from hub.rows_of(str(source))
        return
    with naming(source):
        for where, value in _in_file(path):
            if isinstance(value, ValueError):
                raise InputError(", ".join(filter(None, [str(source), where])) + f": {value}")
            yield value


def _in_file(path: Path) -> Iterator[tuple[str, Any]]:
    kinds = {suffix.lower() for suffix in path.suffixes[-2:]}
    with opened(path) as file:
        start = head(file, 4096).lstrip()
        if start.startswith(b"PAR1"):
            yield from parquet_rows(file)
        elif start.startswith(b"PK\x03\x04"):
            yield "", ValueError("a workbook or zip file cannot be read; save it as CSV")
        elif kinds & {".csv", ".tsv"}:
            yield from _table(file, path, "\t" if ".tsv" in kinds else delimited.DELIMITERS)
        elif ".txt" in kinds:
            lines = file.read().decode().replace("\r\n", "\n").split("\n")
            yield from (("", line) for line in lines if line.strip())
        elif ".json" in kinds and start.startswith(b"["):
            try:
                yield from (("", row) for row in parse_json(file.read()))
            except ValueError as error:
                yield "", ValueError(f"not valid JSON: {error}")
        else:
            yield from ((f"line {line}", value) for line, value in parsed_lines(file, path))


def _table(file: IO[bytes], path: Path, delimiters: str) -> Iterator[tuple[str, Any]]:
    """Yield each row under the header. A cell is its exact text, or None if it is empty."""
    layout = delimited.layout_of(file, delimiters, is_log=False)
    for where, row in delimited.rows(file, layout or delimited.Layout(delimiters[0])):
        if row is None:
            log.warning(f"{path}, {where}: skipped it as a title above the header")
        else:
            yield where, row
