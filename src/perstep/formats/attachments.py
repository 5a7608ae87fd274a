"""Keeping each image or latent once in a line, however often the episode shows it."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from perstep.core.media import digest

KEY = "media"
_DATA = re.compile(r"data:[\w.+-]+/[\w.+-]+;base64,")
_NAME = re.compile(r"sha256:[0-9a-f]{64}")


def pooled(record: dict[str, Any]) -> dict[str, Any]:
    """Move each `data:` URL that recurs to a table, and leave its hash in its places."""
    counts = Counter[str]()

    def count(text: str) -> str:
        counts.update([text] if _DATA.match(text) else ())
        return text

    _mapped(record, count)
    names = {url: f"sha256:{digest(url)}" for url, times in counts.items() if times > 1}
    table = {KEY: {name: url for url, name in names.items()}} if names else {}
    return dict(_mapped(record, lambda text: names.get(text, text))) | table


def restored(record: dict[str, Any]) -> dict[str, Any]:
    """Undo `pooled`. Any other value under its key is the user's own, and stays."""
    table = record.get(KEY)
    if not isinstance(table, dict) or not table or not all(map(_NAME.fullmatch, table)):
        return record
    for name, url in record.pop(KEY).items():
        if not isinstance(url, str) or name != f"sha256:{digest(url)}":
            raise ValueError(f"{KEY}: {name[:23]} is not the hash of what it holds")
    return dict(_mapped(record, lambda text: table.get(text, text)))


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_mapped(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
