"""Tables as records, one a row: Parquet, CSV and TSV."""

import base64
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from perstep.core.errors import needs_extras
from perstep.formats.plain_keys import PLAIN_KEYS
from perstep.formats.records import Object
from perstep.formats.storage import delimited
from perstep.formats.values import nested, plain_name

_NESTED = frozenset(
    "completions conversations feedback info labels messages meta parent steps tools traj".split()
)
_KNOWN = _NESTED | {*chain(*PLAIN_KEYS.values()), "role", "content", "tool_calls", "tool_call_id"}


class NotALog(ValueError):
    """A fault that a file of any other kind would have. A folder may hold such files."""


def parquet_rows(file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    with needs_extras():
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
    """Yield each row under the header, with an empty cell as null. The header may be repeated."""
    if not (layout := delimited.layout_of(file, is_log=True)):
        yield "line 1", NotALog("not valid JSON, nor Parquet, nor the header of a table")
        return
    for where, row in delimited.rows(file, layout, _column):
        if isinstance(row, ValueError):
            yield where, NotALog(row)
        elif row and not all(cell and _column(cell.strip()) == name for name, cell in row.items()):
            yield where, _unpacked(row)


def _column(title: str) -> str:
    return plain_name(title) if plain_name(title) in _KNOWN else title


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
