"""Paths into a record: `a.b.0`, `turns.*.text`, `a|b` and `{a}/{b}`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from perstep.core.episode import canonical
from perstep.formats.values import key, nested, plain_name

ABSENT: Any = object()

_SLOT = re.compile(r"\{([^{}]+)\}")


def find(record: Any, path: str) -> Any:
    """Return what a path leads to, or `ABSENT`. Under `*`, an item that lacks it gives null."""
    if _SLOT.search(path):
        found = {inner: find(record, inner) for inner in _SLOT.findall(path)}
        if any(value is ABSENT or value is None for value in found.values()):
            return ABSENT
        return _SLOT.sub(lambda slot: canonical(key(found[slot[1]])), path)
    options = [_walk(record, keys) for keys in _options(record, path)]
    present = [value for value in options if value is not ABSENT]
    return next((value for value in present if value is not None), None) if present else ABSENT


def without(record: Any, paths: Sequence[str]) -> Any:
    """Return a record less what these paths lead to, and less what that leaves empty."""
    for path in paths:
        for keys in _options(record, path):
            record = _pruned(record, keys) or {}
    return record


def outline(record: Any, depth: int = 3) -> Iterator[str]:
    """Yield the paths that a record offers."""
    if isinstance(record, list):
        record = {"*": record[0]} if record and isinstance(record[0], dict) else None
    for name, value in record.items() if isinstance(record, dict) and depth else ():
        if name != "*":
            yield name
        yield from (f"{name}.{inner}" for inner in outline(nested(value), depth - (name != "*")))


def _options(record: Any, path: str) -> Iterator[list[str]]:
    for option in map(str.strip, path.split("|")):
        yield [option] if isinstance(record, dict) and option in record else option.split(".")


def _walk(value: Any, keys: Sequence[str]) -> Any:
    if not keys:
        return value
    value, first, later = nested(value), keys[0], keys[1:]
    if first == "*" and isinstance(value, dict | list):
        found = [
            _walk(item, later) for item in (value.values() if isinstance(value, dict) else value)
        ]
        if found and all(item is ABSENT for item in found):
            return ABSENT
        found = [None if item is ABSENT else item for item in found]
        return [item for inner in found for item in inner or ()] if "*" in later else found
    if isinstance(value, list) and re.fullmatch(r"-?[0-9]+", first):
        return _walk(value[int(first)], later) if -len(value) <= int(first) < len(value) else ABSENT
    if isinstance(value, dict) and (name := _spelling(value, first)) in value:
        return _walk(value[name], later)
    return ABSENT


def _spelling(value: dict[str, Any], wanted: str) -> str:
    """A table's header may differ from the path in case and spacing."""
    if wanted in value:
        return wanted
    return next((name for name in value if plain_name(name) == plain_name(wanted)), wanted)


def _pruned(value: Any, keys: Sequence[str]) -> Any:
    if not keys:
        return None
    if keys[0] == "*" and isinstance(value, list):
        kept = [_pruned(item, keys[1:]) for item in value]
        return kept if any(kept) else None
    if isinstance(value, dict) and (first := _spelling(value, keys[0])) in value:
        left = _pruned(nested(value[first]) if keys[1:] else None, keys[1:])
        others = {name: item for name, item in value.items() if name != first}
        return (others if left is None else value | {first: left}) or None
    return value
