"""Changing the text of an episode, wherever in it the text is."""

import re
from collections.abc import Callable
from typing import Any

from perstep.core.episode import Episode

_SPELLS_TEXT = re.compile(
    r"(token|input|output|prompt|completion|response)_ids$|^logprobs$|^tokens$"
)


def rewritten(episode: Episode, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Episode:
    """Return the episode whose record `change` returns, or the same one if nothing changed.

    A changed episode has no token ids, since they spell the old text. A message that stands in
    many steps' contexts is changed once.
    """
    apart = {"steps": {"__all__": {"tokens", "context"}}}
    record = episode.model_dump(exclude=apart, exclude_defaults=True)
    seen = {id(message): message for step in episode.steps for message in step.context or ()}
    record["contexts"] = list(seen.values())
    if (changed := change(record)) == record:
        return episode
    changed = _without_ids(changed)
    messages = dict(zip(seen, changed.pop("contexts"), strict=True))
    clean = Episode.model_validate(changed)
    for old, new in zip(episode.steps, clean.steps, strict=True):
        if old.context is not None:
            new.context = [messages[id(message)] for message in old.context]
        for entry in new.feedback if new.text != old.text else ():
            entry.span = None
    return clean


def _without_ids(value: Any) -> Any:
    """Drop the token ids and log-probs that readers keep in `meta` and on messages."""
    if isinstance(value, list):
        return list(map(_without_ids, value))
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in ("tools", "tool_calls", "reference") else _without_ids(item)
        for key, item in value.items()
        if not (isinstance(item, list | dict) and _SPELLS_TEXT.search(str(key)))
    }
