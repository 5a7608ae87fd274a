"""State keys: the ways to tell whether two actions were chosen in the same state."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from perstep.core.episode import Episode, canonical, text_of
from perstep.core.errors import InputError, unknown
from perstep.core.loading import describe, load
from perstep.core.steps import calls, images_of
from perstep.credit.clusters import by_embedding, by_pictures, by_text

StateKey: TypeAlias = str | Callable[[Episode, int], Any] | None
_Keys: TypeAlias = Callable[[Episode], Iterator[Hashable]]

THRESHOLDS = {"similar": 0.9, "embedding": 0.9, "visual": 0.99}


def keys(
    key: StateKey,
    episodes: Sequence[Episode],
    rows: Iterable[tuple[int, int]],
    groups: Sequence[int],
) -> list[Hashable]:
    """Return the state of each row, a row being an episode's index and a step's.

    `key` is None for the declared state, else the observation; a name in `EXACT`;
    `similar[@THRESHOLD]`; `embedding[:ENCODER][@THRESHOLD]`; `visual[@THRESHOLD]`; or a
    function of an episode and a step's index, itself or as `file.py:name`.
    """
    kind = key.replace("@", ":").partition(":")[0] if isinstance(key, str) else None
    exact = observation if kind == "visual" else _exact(None if kind in FUZZY else key)
    listed = [list(exact(episode)) for episode in episodes]
    states = [listed[episode][turn] for episode, turn in rows]
    if not isinstance(key, str) or kind not in FUZZY:
        return states
    name, threshold = _threshold(key, THRESHOLDS[kind])
    if kind == "visual":
        return by_pictures(states, groups, threshold, images_of(episodes))
    if kind == "similar":
        return by_text(states, groups, threshold)
    return by_embedding(states, groups, threshold, name.partition(":")[2])


def declared(episode: Episode) -> Iterator[Hashable]:
    """Yield each step's `state`, or else the observation before it."""
    for step, seen in zip(episode.steps, observation(episode), strict=True):
        yield seen if step.state is None else step.state


def observation(episode: Episode) -> Iterator[Hashable]:
    """Yield the observation before each step.

    Silence is no state to share: a step that follows none is matched with no other.
    """
    seen: Hashable = text_of([m for m in episode.messages if m.get("role") != "system"])
    for step in episode.steps:
        yield seen
        seen = text_of(step.observation) or object()


def history(episode: Episode) -> Iterator[Hashable]:
    """Yield a digest of all that came before each step, or of its `context` if it has one."""
    past = _digest(b"", text_of(episode.messages))
    for step in episode.steps:
        past = _digest(past, step.state)
        yield past if step.context is None else _digest(b"", text_of(step.context))
        past = _digest(past, [step.text, text_of(step.observation)])


def calls_so_far(episode: Episode) -> Iterator[Hashable]:
    """Yield a digest of the tool calls before each step, whatever was said around them."""
    past = _digest(b"", episode.task)
    for step in episode.steps:
        yield past
        for call in calls(step):
            past = _digest(past, [call.name, call.arguments])


EXACT: dict[str, _Keys] = {"observation": observation, "history": history, "calls": calls_so_far}
FUZZY = tuple(THRESHOLDS)


def _exact(key: StateKey) -> _Keys:
    if key is None:
        return declared
    if not isinstance(key, str):
        return partial(_by_function, key)
    if ":" in key:
        return partial(_by_function, load(key, "state key"))
    if key not in EXACT:
        raise unknown("state_key", key, [*EXACT, *FUZZY], "Name your own as file.py:name.")
    return EXACT[key]


def _by_function(function: Callable[[Episode, int], Any], episode: Episode) -> Iterator[Hashable]:
    for turn in range(len(episode.steps)):
        try:
            key = function(episode, turn)
            yield canonical(key) if isinstance(key, dict | list) else _hashable(key)
        except Exception as error:
            raise InputError(f"state_key(episode, index) failed: {describe(error)}") from error


def _hashable(key: Hashable) -> Hashable:
    hash(key)
    return object() if key is None else key


def _threshold(key: str, usual: float) -> tuple[str, float]:
    name, _, given = key.partition("@")
    try:
        if 0 <= (threshold := float(given or usual)) <= 1:
            return name, threshold
    except ValueError:
        pass
    raise InputError(f"state_key {key}: the threshold after @ must be a number from 0 to 1")


def _digest(past: bytes, news: Any) -> bytes:
    text = canonical([news]).encode(errors="backslashreplace")
    return hashlib.blake2b(past + text, digest_size=16).digest()
