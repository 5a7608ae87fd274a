"""The user's tasks: the rows of a file or of a `datasets` name."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from perstep.episode import canonical
from perstep.errors import InputError, needs_extras, unknown
from perstep.files import parse_json, parsed_lines
from perstep.formats.storage import tables
from perstep.formats.storage.sources import head, opened
from perstep.rollout.tasks import Row

_TABLES = {".csv", ".tsv"}
_FILES = {*_TABLES, ".gz", ".json", ".jsonl", ".parquet", ".txt"}


def read_rows(source: str | Path, columns: Mapping[str, str] | None = None) -> list[Row]:
    """Read tasks. Rows with one `id`, or equal, share a name.

    Args:
        source: A file, or a data set as `name`, `name:split` or `name:subset:split`.
        columns: For each key that the environment reads, the user's own name for it.
    """
    names: dict[str, str] = {}
    rows = []
    for number, value in enumerate(_values(str(source)), 1):
        data = _renamed(value, columns, f"{source}, task {number}") if columns else value
        has_id = isinstance(data, dict) and data.get("id") is not None
        name = (
            canonical(data["id"]) if has_id else names.setdefault(canonical(data), f"row-{number}")
        )
        rows.append(Row(name, data))
    if not rows:
        raise InputError(f"{source}: it holds no tasks")
    return rows


def _renamed(row: Any, columns: Mapping[str, str], where: str) -> dict[str, Any]:
    keys = row if isinstance(row, dict) else {}
    if lacking := set(columns.values()) - keys.keys():
        raise InputError(f"{where}: {unknown('column', min(lacking), keys)}")
    return keys | {ours: keys[theirs] for ours, theirs in columns.items()}


def _values(source: str) -> Iterator[Any]:
    path = Path(source)
    if not path.is_file() and path.suffix.lower() not in _FILES:
        yield from _data_set(source)
        return
    try:
        for where, value in _in_file(path):
            if isinstance(value, ValueError):
                raise InputError(", ".join(filter(None, [source, where])) + f": {value}")
            yield value
    except (OSError, EOFError, UnicodeError) as error:
        raise InputError(f"{source}: {getattr(error, 'strerror', None) or error}") from error


def _in_file(path: Path) -> Iterator[tuple[str, Any]]:
    kinds = {suffix.lower() for suffix in path.suffixes}
    with opened(path) as file:
        start = head(file, 4096).removeprefix(BOM_UTF8).lstrip()
        if start.startswith(b"PAR1"):
            yield from tables.parquet_rows(file)
        elif kinds & _TABLES:
            yield from tables.csv_rows(file)
        elif ".json" in kinds and start.startswith(b"["):
            try:
                yield from (("", row) for row in parse_json(file.read().removeprefix(BOM_UTF8)))
            except ValueError as error:
                yield "", ValueError(f"not valid JSON: {error}")
        else:
            yield from ((f"line {line}", value) for line, value in parsed_lines(file, path))


def _data_set(source: str) -> list[Any]:
    with needs_extras():
        import datasets
    name, *rest = source.split(":")
    *subset, split = rest or ["train"]
    try:
        return list(datasets.load_dataset(name, *subset[:1], split=split))
    except Exception as error:  # it has errors of many kinds, and so has the hub
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{source} is no file here, and `datasets` says: {cause}") from error
