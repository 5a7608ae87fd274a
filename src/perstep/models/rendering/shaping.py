"""Messages in the shapes that chat templates want."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from perstep.core.episode import Message, text_of

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one


class CallShape(NamedTuple):
    """How a template must be given a turn with calls.

    Attributes:
        json_arguments: As JSON text, and not as an object.
        short_ids: With ids of nine letters and digits.
        parallel: Whether it writes several calls in one turn.
        words: Whether it writes words before them.
    """

    json_arguments: bool
    short_ids: bool
    parallel: bool = True
    words: bool = True


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(REASONING_KEYS, reasoning)


def with_calls(message: Message, shape: CallShape) -> Message:
    """Return a turn with calls, or a result, in this shape. Arguments are objects beforehand."""
    if shape.short_ids and "tool_call_id" in message:
        return message | {"tool_call_id": _short(message["tool_call_id"])}
    if not message.get("tool_calls"):
        return message
    return message | {
        "content": message["content"] if shape.words else "",
        "tool_calls": [_shaped(call, shape) for call in message["tool_calls"]],
    }


def one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield a turn for each call, with its result after it."""
    waiting: list[Message] = []
    for message in messages:
        calls = message.get("tool_calls") or ()
        if message["role"] == "tool" and waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            answered = message.get("tool_call_id")
            yield waiting.pop(ids.index(answered) if answered in ids else 0)
        else:
            yield from waiting
            waiting = []
        if len(calls) > 1:
            later = {"role": "assistant", "content": ""}
            waiting = [
                (later if n else message) | {"tool_calls": [call]} for n, call in enumerate(calls)
            ]
        else:
            yield message
    yield from waiting


def without_system_role(messages: Sequence[Message]) -> list[Message]:
    """Put the system prompt at the head of the first user message."""
    system, *rest = messages
    opening = [rest.pop(0)] if rest and rest[0]["role"] == "user" else []
    return [{"role": "user", "content": "\n\n".join(map(text_of, [system, *opening]))}, *rest]


def _shaped(call: dict[str, Any], shape: CallShape) -> dict[str, Any]:
    function = dict(call["function"])
    if shape.json_arguments:
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    call_id = call.get("id") or ""
    call_id = _short(call_id) if shape.short_ids else call_id
    return {"id": call_id, "type": "function", "function": function}


def _short(call_id: object) -> str:
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
