"""The user's tasks: the rows of a file, of a `datasets` name, or of a value in Python."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Annotated, Any, TypeAlias, cast

from pydantic import BeforeValidator
from pydantic_core import to_jsonable_python

from perstep.core.episode import canonical
from perstep.core.errors import InputError, unknown
from perstep.core.files import write_lines
from perstep.core.loading import find, located, name_of, naming_errors
from perstep.core.scripts import require_no_training
from perstep.formats.storage.rows import values_in
from perstep.rollout.tasks import Row, content_name

_SAVED = f"tasks-{12 * '[0-9a-f]'}.jsonl"
_held: dict[str, list[Any]] = {}  # rows given in Python, by the name of their file in a run folder


def _named(given: Any) -> str:
    """Return the name that data is saved under. Rows in memory are named by their content."""
    if isinstance(given, str | Path):
        return name_of(str(given)) if _is_python(given) else located(given)
    rows = _values_of(given)
    digest = hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()[:12]
    _held[name := f"tasks-{digest}.jsonl"] = rows
    return name


TaskSource: TypeAlias = Annotated[str, BeforeValidator(_named)]
"""The type of `env.data`: a name, or a data set, a list of rows or a function that returns one."""


def save_rows(names: Iterable[Any], folder: Path) -> list[Path]:
    """Write those of these data that were given in Python into a run's folder."""
    paths = [folder / name for name in names if isinstance(name, str) and name in _held]
    for path in paths:
        write_lines(path, map(json.dumps, _held[path.name]))
    return paths


def recall_rows(folder: Path) -> None:
    """Make the data that `save_rows` wrote known by its name again."""
    _held.update({path.name: list(values_in(path)) for path in folder.glob(_SAVED)})


def read_rows(source: str | Path, columns: Mapping[str, str] | None = None) -> list[Row]:
    """Read tasks, each named by its `id` or else by its content.

    Args:
        source: A file, `file.py:name`, or a data set as `name[:subset]:split` or `name`.
        columns: For each key that the environment reads, the user's own name for it.
    """
    rows = [
        row_of(_renamed(value, columns, f"{source}, task {number}") if columns else value)
        for number, value in enumerate(_values_at(str(source)), 1)
    ]
    if not rows:
        raise InputError(f"{source}: it holds no tasks")
    return rows


def row_of(data: Any) -> Row:
    """Return a task under its `id`, or else a name made from its content."""
    has_id = isinstance(data, dict) and data.get("id") is not None
    return Row(canonical(data["id"]) if has_id else content_name(data), data)


def _is_python(source: str | Path) -> bool:
    return str(source).rpartition(":")[0].endswith(".py")


def _values_at(source: str) -> Iterable[Any]:
    if not _is_python(source):
        return _held[source] if source in _held else values_in(source)
    with naming_errors(source):
        return _values_of(find(source, "data set", may_train=True))


def _values_of(data: Any) -> list[Any]:
    """Return the rows of a data set, of a list or of what a function returns, as JSON values."""
    require_no_training(data)
    data = data() if callable(data) else data
    if isinstance(data, Mapping):
        raise InputError(f"give one of the data's splits, not all of {', '.join(map(str, data))}")
    if not isinstance(data, Sized) or not isinstance(data, Iterable) or isinstance(data, str):
        raise InputError(
            f"tasks must be a data set or a list of rows, not {type(data).__name__}. "
            "Of a stream, give list(stream.take(N))."
        )
    is_pandas = hasattr(data, "iloc")
    rows = cast("Any", data).to_dict("records") if is_pandas else list(data)
    return list(to_jsonable_python(rows, bytes_mode="base64", fallback=_listed))


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # NumPy and torch
        raise InputError(f"a task holds a {type(value).__name__}, which cannot be saved as JSON")
    return value.tolist()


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
