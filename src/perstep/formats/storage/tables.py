"""Tables as records, one a row: Parquet, CSV and TSV."""

import base64
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from perstep.core import files
from perstep.core.decoding import head
from perstep.formats.plain_keys import PLAIN_KEYS
from perstep.formats.records import Object
from perstep.formats.values import nested, plain_name

_NESTED = frozenset(
    "completions conversations feedback info labels messages meta parent steps tools traj".split()
)
_KNOWN = _NESTED | {*chain(*PLAIN_KEYS.values()), "role", "content", "tool_calls", "tool_call_id"}
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class NotALog(ValueError):
    """A fault that a file of any other kind would have. A folder may hold such files."""


def parquet_rows(file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", _unpacked({name: _plain(cell) for name, cell in row.items()})
    except pyarrow.ArrowException as error:
        yield "", ValueError(f"not valid Parquet: {error}")


def csv_rows(file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    """Yield each row under the header, with an empty cell as null."""
    csv.field_size_limit(files.MAX_LINE_BYTES)
    if not (layout := _layout(head(file, 2**20).decode("utf-8", "replace"))):
        yield "line 1", NotALog("not valid JSON, nor Parquet, nor the header of a table")
        return
    delimiter, titles = layout
    header: list[str] = []
    titled: list[str] = []
    line = 1
    with io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as text:
        reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            for index, cells in enumerate(reader):
                where, line = f"line {line}", reader.line_num + 1
                if index == titles:
                    titled = [cell.strip() for cell in cells]
                    header = [plain_name(t) if plain_name(t) in _KNOWN else t for t in titled]
                    if twice := repeated_name(header):
                        yield where, NotALog(f"two columns are named {twice!r}")
                        return
                elif header and filled(cells) and list(map(str.strip, cells)) != titled:
                    yield where, _row(header, cells)
        except csv.Error as error:
            yield f"line {line}", NotALog(f"not valid CSV: {error}; nothing after it can be read")


def filled(cells: list[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def fits(header: list[str], cells: list[str]) -> bool:
    """Say whether each named column has a cell, and no text lies beyond the header."""
    return not any(header[len(cells) :]) and not filled(cells[len(header) :])


def repeated_name(header: list[str]) -> str | None:
    return next((name for name, count in Counter(header).items() if name and count > 1), None)


def _layout(sample: str) -> tuple[str, int] | None:
    """Return the delimiter, and how many title rows stand above the header."""
    choices = []
    for delimiter in ",\t;|" * ("\0" not in sample.partition("\n")[0]):
        reader = csv.reader(io.StringIO(sample, ""), delimiter=delimiter, skipinitialspace=True)
        rows = list(islice(reader, 20))
        widths = Counter(len(row) for row in rows if filled(row) > 1)
        for index, row in enumerate(rows[:6]):
            names = all(len(cell) < 100 and "\n" not in cell for cell in row)
            if names and filled(row) > 1 and len(row) >= widths.most_common(1)[0][0]:
                choices.append((-index, len(row), delimiter))
                break
    return (max(choices)[2], -max(choices)[0]) if choices else None


def _row(header: list[str], cells: list[str]) -> Object | ValueError:
    if not fits(header, cells):
        return NotALog(f"read as a table, it has {len(cells)} cells under {len(header)} columns")
    if any(map(_NOT_UTF8.search, [*header, *cells])):
        return NotALog("the text is not UTF-8; save the file as 'CSV UTF-8'")
    texts = [cell.replace("\r\n", "\n") or None for cell in cells]
    return _unpacked({name: text for name, text in zip(header, texts, strict=False) if name})


def _unpacked(row: Object) -> Object:
    """Parse the cells by which a format is told. Any other is parsed when a list is asked of it."""
    return row | {name: nested(row[name]) for name in row.keys() & _NESTED}


def _plain(cell: Any) -> Any:
    """Return a cell as JSON. Parquet gives every struct every key, so a null one is absent."""
    if isinstance(cell, dict):
        return {str(name): _plain(item) for name, item in cell.items() if item is not None}
    if isinstance(cell, list):
        is_map = bool(cell) and isinstance(cell[0], tuple)
        return _plain(dict(cell)) if is_map else [_plain(item) for item in cell]
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            return base64.b64encode(cell).decode()
    return cell if cell is None or isinstance(cell, str | int | float) else str(cell)
