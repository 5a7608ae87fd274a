"""Settings as flat keys, as `--set` spells them."""

from collections.abc import Container, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from perstep.core.errors import InputError
from perstep.core.files import read_toml
from perstep.core.loading import name_of, part_name


def gather(file: str | Path | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config file's settings, overridden by the given ones."""
    return (flatten(read_toml(Path(file))) if file else {}) | flatten(given)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the tables `env` and `compute` into `env`, `env.key` and so on, and drop any None."""
    flat = dict(values)
    flat |= {key: _named(flat[key]) for key in ("method", "judge") if key in flat}
    if agent := flat.pop("agent", None):
        if flat.get("env"):
            raise InputError("give an agent or an environment, not both: an agent owns its loop")
        flat["env"] = {"name": "agent", "run": agent}
    if isinstance(env := flat.get("env"), partial) and not env.args:
        with suppress(ValueError):  # one that holds live objects stays as it is
            flat["env"] = {"name": env.func} | to_jsonable_python(env.keywords)
    for table in (name for name in ("env", "compute") if isinstance(flat.get(name), Mapping)):
        flat |= {f"{table}.{key}": value for key, value in flat.pop(table).items()}
    if "env.name" in flat:
        flat["env"] = flat.pop("env.name")
    return {key: value for key, value in flat.items() if value is not None}


def _named(parts: Any) -> Any:
    if isinstance(parts, list | tuple):
        return list(map(_named, parts))
    return part_name(parts) if callable(parts) else parts


def as_plain(values: dict[str, Any]) -> dict[str, Any]:
    """Return settings as they are saved. A function is saved by its name."""

    def named(value: Any) -> str:
        if not callable(value):
            raise ValueError(f"{value!r:.60} is not")
        return name_of(value)

    try:
        return dict(to_jsonable_python(values, fallback=named))
    except ValueError as error:
        raise InputError(f"settings must be plain data, so they can be saved: {error}") from error


def take_prefixed(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the keys that have this prefix, and return them without it."""
    keys = [key for key in values if key.startswith(prefix)]
    return {key.removeprefix(prefix): values.pop(key) for key in keys}


def nested(values: Mapping[str, Any], tables: Container[str]) -> dict[str, Any]:
    """Move each key such as `args.a.b` into the table that it starts with, if that is one."""

    def put(table: Any, path: list[str], value: Any, key: str) -> dict[str, Any]:
        if not isinstance(table, Mapping):
            raise InputError(f"{key} cannot be set, since {table!r:.60} is not a table")
        first, *rest = path
        return {**table, first: put(table.get(first, {}), rest, value, key) if rest else value}

    dotted = [key for key in values if "." in key and key.partition(".")[0] in tables]
    result = {key: value for key, value in values.items() if key not in dotted}
    for key in dotted:
        result = put(result, key.split("."), values[key], key)
    return result
