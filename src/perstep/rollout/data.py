"""The user's tasks: the rows of a file or of a `datasets` name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perstep.core.episode import canonical
from perstep.core.errors import InputError, unknown
from perstep.formats.storage.rows import values_in
from perstep.rollout.tasks import Row, content_name


def read_rows(source: str | Path, columns: Mapping[str, str] | None = None) -> list[Row]:
    """Read tasks, each named by its `id` or else by its content.

    Args:
        source: A file, or a data set as `name`, `name:split` or `name:subset:split`.
        columns: For each key that the environment reads, the user's own name for it.
    """
    rows = [
        row_of(_renamed(value, columns, f"{source}, task {number}") if columns else value)
        for number, value in enumerate(values_in(source), 1)
    ]
    if not rows:
        raise InputError(f"{source}: it holds no tasks")
    return rows


def row_of(data: Any) -> Row:
    """Return a task under its `id`, or else a name made from its content."""
    has_id = isinstance(data, dict) and data.get("id") is not None
    return Row(canonical(data["id"]) if has_id else content_name(data), data)


def _renamed(row: Any, columns: Mapping[str, str], where: str) -> dict[str, Any]:
    try:
        return {**row, **{ours: _cell(row, theirs) for ours, theirs in columns.items()}}
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    except TypeError as error:
        raise InputError(f"{where}: it has no columns, being {row!r:.60}") from error


def _cell(row: Any, column: str) -> Any:
    """Return a column's value. `a.b` is the key `b` of the column `a`, and `a.0` its first item."""
    cells = {str(i): item for i, item in enumerate(row)} if isinstance(row, list) else row
    cells = cells if isinstance(cells, dict) else {}
    if column in cells:
        return cells[column]
    outer, _, inner = column.partition(".")
    if outer not in cells:
        raise unknown("column", outer, cells)
    return _cell(cells[outer], inner)
