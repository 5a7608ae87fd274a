"""From wherever logs are kept to a stream of episodes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from perstep.episode import Episode
from perstep.errors import InputError
from perstep.formats import native, ratings
from perstep.settings import Settings

Source: TypeAlias = str | Path | Sequence[str | Path]


class ReadSettings(Settings):
    """How logs are read. A command on logs extends these."""


def take_reading(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the settings of reading from `given`, and return them."""
    keys = [key for key in given if key.partition(".")[0] in ReadSettings.model_fields]
    return {key: given.pop(key) for key in keys}


def stream(source: Source, settings: ReadSettings) -> Iterator[Episode]:
    """Yield each episode, with any feedback that people gave it in the viewer."""
    for path in [source] if isinstance(source, str | Path) else source:
        yield from ratings.merged(_episodes(Path(path)), Path(path))


def _episodes(path: Path) -> Iterator[Episode]:
    folder = path / "episodes" if (path / "config.toml").is_file() else path
    if not (files := sorted(folder.glob("*.jsonl")) if path.is_dir() else [path]):
        raise InputError(f"{folder}: the folder holds no .jsonl file")
    for file in files:
        yield from native.read(file)
