"""Errors and warnings about a user's input, and the wording that they share."""

import logging
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache

from pydantic import ValidationError

log = logging.getLogger("perstep")

_EXTRAS = {
    "train": "gymnasium huggingface_hub jinja2 llguidance peft psutil safetensors torch "
    "transformers yaml",
    "envs": "bm25s jsonschema math_verify mcp referencing",
    "judges": "sklearn z3",
    "parquet": "pyarrow",
    "ray": "ray",
    "vision": "PIL playwright resvg_py",
    "diffusion": "diffusers",
}
_WITHOUT_EXTRA = {  # ways round an extra that takes several GB
    "gymnasium": " To play without training, `pip install gymnasium` is enough.",
    "torch": " To use a hosted model without training, give its URL as --model instead.",
}
_PACKAGES = {  # those that are in no extra, by the name that they are imported under
    "bitsandbytes": "bitsandbytes",
    "datasets": "datasets",
    "gem": "gem-llm",
    "minigrid": "minigrid",
    "mlflow": "mlflow",
    "openai": "openai",
    "openenv": "openenv",
    "reasoning_gym": "reasoning-gym",
    "tensorboard": "tensorboard",
    "textarena": "textarena",
    "textworld": "textworld",
    "wandb": "wandb",
}


class InputError(ValueError):
    """Bad input. The message names the cause, and the command line prints nothing else."""


def unknown(kind: str, name: str, known: Iterable[str], hint: str = "") -> InputError:
    """Return the error for a name that is not among `known`, with the nearest one that is."""
    names = sorted(known)
    plain = [other for other in names if other.partition(".")[2] not in names]  # less `STAGE.key`
    names = names if "." in name else plain
    nearest = get_close_matches(name, names, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(plain) or 'none'}."
    return InputError(f"unknown {kind} {name!r}. {advice} {hint}".rstrip())


def require_known(given: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    """Refuse an unknown setting. The key `a.b` is known if the table `a` is."""
    if strange := [key for key in given if {key, key.partition(".")[0]}.isdisjoint(known)]:
        raise unknown("setting", prefix + min(strange), (prefix + key for key in known))


def warn_of_slips(given: Iterable[str], known: Collection[str], where: str) -> None:
    """Warn of keys that may be anything, but that are nearly one which has a meaning."""
    for key in given:
        if key not in known and (near := get_close_matches(key, known, n=1, cutoff=0.88)):
            warn_once(f"{where}: {key!r} means nothing to perstep. Did you mean {near[0]!r}?")


@cache
def warn_once(message: str) -> None:
    """Warn, unless this process has said so before."""
    log.warning(message)


def counted(number: int, noun: str) -> str:
    """Return a number and its noun, in the plural where it is due."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def explain(error: ValidationError) -> str:
    """Return a validation error's first cause as one line: where, what, and the value found."""
    first = error.errors()[0]
    where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] not in ("missing", "value_error"):
        cause = f"{cause[0].lower()}{cause[1:]}, got {first['input']!r:.60}"
    return f"{where.lstrip('.')}: {cause}" if where else cause


@contextmanager
def needs_extras() -> Iterator[None]:
    """Turn a failed import of an optional library into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if extra := next((name for name, own in _EXTRAS.items() if package in own.split()), None):
            pip = f"{shlex.quote(sys.executable)} -m pip"  # another pip would look perstep up
            raise InputError(
                f"this needs {package}, from the {extra!r} extra: run "
                f"`{pip} install 'perstep[{extra}]'`.{_WITHOUT_EXTRA.get(package, '')}"
            ) from error
        if package in _PACKAGES:
            raise InputError(f"this needs `pip install {_PACKAGES[package]}`") from error
        raise


@contextmanager
def warning_once() -> Iterator[None]:
    """Let each kind of warning through once, however many updates raise it."""
    seen: set[object] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(seen)
        seen.add(record.msg)
        return len(seen) > before

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
