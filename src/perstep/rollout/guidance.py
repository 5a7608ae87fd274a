"""What a run adds to the environment's words: instructions, tool descriptions and lessons.

The record holds what the policy saw. What was added is also noted under `meta["guidance"]`, of the
episode or, for lessons, of the step, so that a replay can tell it from the environment's words.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from perstep.core.episode import Episode, Message, Step, Tool, text_of
from perstep.core.settings import Guidance, RolloutSettings
from perstep.rollout.echoes import news

NOTE = "guidance"
LEARNED = "guidance"  # in a run's memory: what the policy is shown from then on


def guide(
    guidance: Guidance | str | Path | None, messages: Sequence[Message], tools: Sequence[Tool] = ()
) -> tuple[list[Message], list[Tool]]:
    """Return a request's messages and tools as a run with this `guidance` would show them."""
    found = RolloutSettings.checked({"guidance": guidance}).guidance or Guidance()
    said = instructed(messages, _joined(found.instructions, recalled(found, messages)))
    return said, described(tools, found.tools)


def learned(memory: Mapping[str, Any], settings: RolloutSettings) -> Guidance:
    """Return the guidance that a run has come to, or else that which it began with."""
    return Guidance.model_validate(memory.get(LEARNED) or settings.guidance or {})


def note_of(settings: RolloutSettings) -> dict[str, Any]:
    """Return the `meta` of an episode that is to be played with these settings."""
    guidance = settings.guidance or Guidance()
    text = _joined(settings.instructions, guidance.instructions)
    note = {key: value for key, value in (("system", text), ("tools", guidance.tools)) if value}
    return {NOTE: note} if note else {}


def noted(on: Episode | Step, key: str = "system") -> Any:
    """Return what the run added to an episode: by default, to its system prompt."""
    note = on.meta.get(NOTE)
    return note.get(key) if isinstance(note, dict) else None


def instructed(messages: Sequence[Message], text: str | None) -> list[Message]:
    """Return the messages with `text` at the end of their system prompt, or as one."""
    if not text:
        return list(messages)
    if not messages or messages[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": _joined(text_of(messages[0]), text)}, *messages[1:]]


def described(tools: Sequence[Tool], descriptions: Mapping[str, str] | None) -> list[Tool]:
    """Return the tools, with these descriptions by name in place of their own."""

    def one(tool: Tool) -> Tool:
        if isinstance(function := tool.get("function"), dict):
            return tool | {"function": one(function)}
        text = (descriptions or {}).get(str(tool.get("name")))
        return tool if text is None else tool | {"description": text}

    return list(map(one, tools))


def situation(messages: Sequence[Message]) -> str:
    """Return the state as a policy sees it: all that was said since its last reply."""
    return text_of(news(messages))


def recalled(guidance: Guidance | None, messages: Sequence[Message]) -> str:
    """Return the lessons from the states that are most like this one. Ties go to the newer."""
    if not guidance or not guidance.lessons:
        return ""
    state = situation(messages)
    rated = [(likeness(state, lesson.state), lesson.text) for lesson in reversed(guidance.lessons)]
    rated.sort(key=lambda pair: -pair[0])
    near = dict.fromkeys(text for alike, text in rated if alike >= guidance.likeness)
    return "\n".join(list(near)[: guidance.recalled])


def likeness(a: str, b: str) -> float:
    """Return the Jaccard index of two texts' words and pairs of neighbouring words."""
    first, second = _terms(a), _terms(b)
    return len(first & second) / len(first | second) if first or second else 1.0


def _terms(text: str) -> set[object]:
    words = re.findall(r"\w+|[^\w\s]", text.casefold())
    return {*words, *pairwise(words)}


def _joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
