"""Data sets that the `datasets` library loads, from a folder or from the hub."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from perstep.core.errors import InputError, needs_extras

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gz)")
_SUFFIX = re.compile(r"\.[a-z]{3,7}$", re.IGNORECASE)


def rows_of(source: str) -> list[Any]:
    """Return the rows of `name`, `name:split` or `name:subset:split`."""
    name, *rest = [source] if Path(source).exists() else source.rsplit(":", 2)
    *subset, split = rest or ["train"]
    folder = Path(name).expanduser()
    if not (name and folder.is_dir()):
        _require_hub_name(name, source)
    with needs_extras():
        import datasets
    try:
        if (folder / "state.json").is_file():  # `save_to_disk` wrote it
            rows = datasets.load_from_disk(folder)
        elif (folder / "dataset_dict.json").is_file():
            rows = datasets.load_from_disk(folder / split)
        else:
            rows = datasets.load_dataset(str(folder), *subset, split=split)
        return list(to_jsonable_python(rows.to_list(), bytes_mode="base64"))
    except Exception as error:  # it has errors of many kinds, and so has the hub
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{source} is no file here, and `datasets` says: {cause}") from error


def _require_hub_name(name: str, source: str) -> None:
    """Refuse what is meant as a path, so that a mistyped one is never sent to the hub."""
    path = Path(name).expanduser()
    beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    if nearest := get_close_matches(path.name, beside, n=1, cutoff=0.8):
        raise InputError(f"{source}: no such file. Did you mean {path.with_name(nearest[0])}?")
    if not _HUB_NAME.fullmatch(name) or _SUFFIX.search(name) or path.parent.is_dir():
        raise InputError(f"{source}: no such file. A data set on the hub is named as owner/name.")
