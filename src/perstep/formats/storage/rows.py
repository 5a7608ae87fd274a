"""The rows of a user's data, such as tasks or a corpus. Unlike a log's, no cell is interpreted."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from perstep.core.decoding import head, naming, opened
from perstep.core.errors import InputError, log
from perstep.core.files import MAX_LINE_BYTES, parse_json, parsed_lines
from perstep.formats.storage import hub
from perstep.formats.storage.tables import filled, fits, parquet_rows, repeated_name


class _Layout(NamedTuple):
    width: int  # the cells that most rows have, if a header could name as many
    delimiter: str
    is_spaced: bool  # the header has a space after each delimiter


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
            yield from _table(file, path, "\t" if ".tsv" in kinds else ",;\t|")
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
    csv.field_size_limit(MAX_LINE_BYTES)
    sample = head(file, 2**20).decode("utf-8", "replace")
    layouts = (_layout(sample, delimiter) for delimiter in delimiters)
    width, delimiter, is_spaced = max(layouts, key=lambda layout: layout.width)
    header: list[str] = []
    line = 1
    with io.TextIOWrapper(file, "utf-8") as text:
        reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
        try:
            for cells in reader:
                where, line = f"line {line}", reader.line_num + 1
                if not filled(cells):
                    continue
                if header:
                    yield where, _row(header, cells)
                elif filled(cells) < min(width, 2):
                    log.warning(f"{path}, {where}: skipped it as a title above the header")
                else:
                    header = [cell.strip() for cell in cells]
                    if twice := repeated_name(header):
                        yield where, ValueError(f"two columns are named {twice!r}")
        except csv.Error as error:
            yield f"line {line}", ValueError(f"not valid CSV: {error}")


def _layout(sample: str, delimiter: str) -> _Layout:
    reader = csv.reader(io.StringIO(sample, newline=None), delimiter=delimiter)
    rows = list(islice(filter(filled, reader), 20)) or [[""]]
    [(usual, _)] = Counter(map(len, rows)).most_common(1)
    header = next((row for row in rows if filled(row) > 1), [])
    is_spaced = bool(header) and all(name.startswith(" ") for name in header[1:])
    return _Layout(min(usual, max(map(filled, rows[:6]))), delimiter, is_spaced)


def _row(header: list[str], cells: list[str]) -> dict[str, str | None] | ValueError:
    if not fits(header, cells):
        return ValueError(f"it has {len(cells)} cells under {len(header)} columns")
    return {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
