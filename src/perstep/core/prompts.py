"""The built-in prompts, which are kept in `prompts.toml`, and a user's replacements for them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from perstep.core.errors import InputError, unknown
from perstep.core.files import read_toml

BUILT_IN = Path(__file__).with_suffix(".toml")
_FIELD = re.compile(r"\{(\w*)\}")
_replacements: ContextVar[Mapping[str, str] | None] = ContextVar("prompts", default=None)


def prompt_text(name: str) -> str:
    """Return the prompt `table.key`: a user's replacement, or else the built-in one."""
    return (_replacements.get() or {}).get(name) or _built_in()[name]


@contextmanager
def replacing_prompts(texts: Mapping[str, str] | None) -> Iterator[None]:
    """Within this block, these prompts stand in for the built-in ones of their names."""
    before = _replacements.set(read_prompts(texts) if texts else None)
    try:
        yield
    finally:
        _replacements.reset(before)


def read_prompts(given: Any) -> dict[str, str]:
    """Return checked replacements by name, from a TOML file or from its tables."""
    tables = read_toml(Path(given)) if isinstance(given, str | Path) else given
    if not isinstance(tables, Mapping):
        raise InputError("give a TOML file of prompts, or a table of them")
    texts = _flat(tables)
    for name, text in texts.items():
        if name not in _built_in():
            raise unknown("prompt", name, _built_in(), "`perstep docs prompts` prints them all.")
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"the prompt {name} must be a text, and not an empty one")
        _require_known_fields(name, text)
    return texts


PromptTexts: TypeAlias = Annotated[dict[str, str], BeforeValidator(read_prompts)]
"""The type of the setting `prompts`. A file is read at once, so a run keeps its texts."""


@cache
def _built_in() -> dict[str, str]:
    return _flat(read_toml(BUILT_IN))


def _flat(tables: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tables.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": text for key, text in value.items()}
        else:
            flat[name] = value
    return flat


def _require_known_fields(name: str, text: str) -> None:
    """Only a prompt that has fields is filled in, so the others may hold any braces."""
    if not (known := _FIELD.findall(_built_in()[name])):
        return
    try:
        used = [(key, spec) for _, key, spec, _ in Formatter().parse(text) if key is not None]
    except ValueError:
        used = [("", "a lone brace")]
    unnamed = sum(not key for key, _ in used)
    if any(key not in known or spec for key, spec in used) or unnamed > known.count(""):
        fields = ", ".join(f"{{{key}}}" for key in known)
        raise InputError(f"the prompt {name} has the fields {fields}. Double any other brace.")
