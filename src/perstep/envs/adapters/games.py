"""What the adapters of game packages share: their errors, and reading a game's attributes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from threading import Lock
from typing import Any

from perstep.core.episode import canonical
from perstep.core.errors import InputError, unknown
from perstep.envs.base import digest

LARGEST_PART = 10_000  # a longer collection, such as a word list, is taken to be constant
_SOKOBAN = Lock()
_SECRETS = "game_number game_code secret_code secret_word target_word full_grid solution".split()


def require_known(id_: str, known: Collection[str], package: str) -> None:
    if id_ not in known:
        raise unknown(f"{package} id", id_, known)


@contextmanager
def making(id_: str) -> Iterator[None]:
    """Blame the settings for what a package raises while it makes an environment."""
    try:
        yield
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"cannot make {id_} with these settings: {error}") from error


def alone(id_: str) -> AbstractContextManager[Any]:
    """Guard a game's setup. Both packages' Sokoban lays out its rooms in module globals."""
    return _SOKOBAN if "Sokoban" in id_ else nullcontext()


def reference_in(attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what a guessing game or a puzzle keeps secret, if it has one of the usual names."""
    secrets = (_plain(attributes[name], ()) for name in _SECRETS if name in attributes)
    return next(({"answer": canonical(secret)} for secret in secrets if secret is not None), None)


def fingerprint(value: Any) -> str:
    """Return a short name that equal game states share, in any process."""
    return digest(_plain(value, ()))


def _plain(value: Any, outer: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), outer)
    if id(value) in outer or callable(value):
        return None
    outer = (*outer, id(value))
    if not isinstance(value, Collection):
        return _plain(getattr(value, "__dict__", None), outer)
    if len(value) > LARGEST_PART:
        return len(value)
    if isinstance(value, Mapping):
        return {canonical(_plain(key, outer)): _plain(item, outer) for key, item in value.items()}
    items = [_plain(item, outer) for item in value]
    return sorted(items, key=canonical) if isinstance(value, set | frozenset) else items
