"""Recognising a conversation by its history, where a request names no episode."""

import hashlib
import re
from collections.abc import Sequence

from perstep.core.episode import Message, canonical, content_of
from perstep.rollout.echoes import gist
from perstep.serve.ask import Ask


def history_keys(ask: Ask, messages: Sequence[Message]) -> list[str]:
    """Return digests of the history up to its last reply: as it is, and under other instructions.

    A handoff changes the instructions, and so does a clock. But many people get one greeting, so
    after a single reply in words only their digits may change.
    """
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        return []
    history = messages[: replies[-1] + 1]
    person = [ask.body.get("user"), ask.body.get("safety_identifier")]
    match ask.body:
        case {"metadata": {"user_id": user}} if ask.dialect.PATH == "messages":
            person.append(user)
    said = _digest(canonical(person), *(gist(m) for m in history if m["role"] != "system"))
    instructions = canonical([content_of(m) for m in history if m["role"] == "system"])
    is_greeting = len(replies) == 1 and not history[-1].get("tool_calls")
    outline = re.sub(r"\d+", "0", instructions) if is_greeting else ""
    return [_digest("exact", said, instructions), _digest("loose", said, outline)]


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()
