"""The rows of TRL's data sets, written so that `datasets` loads them unchanged."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from perstep.core.episode import Message, Tool, text_of
from perstep.core.files import Like, write_lines
from perstep.core.steps import calls

Row: TypeAlias = dict[str, Any]

MARK = "keep_as_json"
"""A key on one message of each column, which no chat template reads. See `write`."""

_CHAT_COLUMNS = ("prompt", "completion", "chosen", "rejected")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class UnfitError(ValueError):
    """A row that no trainer could use. The message completes "rows ..."."""


class Shaper:
    """Makes rows. Each message is converted once, and shared by all the rows that hold it."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # holding the original keeps its id in use

    def chat(self, prompt: Sequence[Message], tools: Sequence[Tool], **replies: Message) -> Row:
        """Return a conversational row: the prompt, and one assistant's message in each reply."""
        if not prompt:
            raise UnfitError("with an empty prompt")
        if not all(text_of(reply).strip() for reply in replies.values()):
            raise UnfitError("with an empty reply")
        row: Row = {"prompt": [self._once(message) for message in prompt]}
        row |= {name: [_message(reply) | {"role": "assistant"}] for name, reply in replies.items()}
        return row | {"tools": self._once(tools) if tools else "[]"}

    def turn(self, seen: Sequence[Message], reply: Message) -> list[Message]:
        """Return what one more turn adds to a completion: what was seen before it, and itself."""
        if not text_of(reply).strip():
            raise UnfitError("with an empty reply")
        return [*map(self._once, seen), _message(reply) | {"role": "assistant"}]

    def _once(self, part: Message | Sequence[Tool]) -> Any:
        if id(part) not in self._done:
            self._done[id(part)] = part, _message(part) if isinstance(part, dict) else _json(part)
        return self._done[id(part)][1]


def stepwise(prompt: Sequence[Message], steps: Sequence[tuple[Sequence[Message], bool]]) -> Row:
    """Return a row for a process reward model. A step is what is new up to a labelled action.

    Speakers are named, unless the row is one question and the pieces of one answer.
    """
    if not prompt:
        raise UnfitError("with an empty prompt")
    later = [message for messages, _ in steps for message in messages]
    named = len(prompt) > 1 or any(m.get("role", "assistant") != "assistant" for m in later)

    def text(messages: Sequence[Message]) -> str:
        for message in messages:
            _check_text(message)
        return "\n\n".join(f"{m.get('role', 'assistant')}: " * named + text_of(m) for m in messages)

    return {
        "prompt": text(prompt),
        "completions": [text(messages) for messages, _ in steps],
        "labels": [label for _, label in steps],
    }


def characters(row: Row) -> int:
    """Return the length of the longest text that a trainer makes of a row, near enough."""
    if "completions" in row:
        return len(row["prompt"]) + sum(map(len, row["completions"]))
    prompt, *replies = (length(row[name]) for name in _CHAT_COLUMNS if name in row)
    return prompt + max(replies) + len(row["tools"])


def length(messages: Sequence[Message]) -> int:
    return sum(map(_length, messages))


def write(parts: Mapping[Path, Sequence[Row]], *, like: Like = None) -> None:
    """Write each part of a data set as JSON Lines, all with the same columns.

    `datasets` infers one type for a column from the first 10 MB. It would fill each call's
    arguments with the keys of all others, turn dates into timestamps, or fail further on. But it
    keeps messages as JSON if it sees two whose keys differ, so the first row's carry `MARK`.
    """
    rows = [row for part in parts.values() for row in part]
    chats = [name for name in _CHAT_COLUMNS if isinstance(rows[0].get(name), list)]
    marked = [name for name in chats if not all(_is_plain(m) for row in rows for m in row[name])]
    unused = {"tools"} if all(row.get("tools") == "[]" for row in rows) else set()

    def lines(part: Sequence[Row]) -> Iterator[str]:
        for index, row in enumerate(part):
            kept = {name: value for name, value in row.items() if name not in unused}
            for name in marked if index == 0 else ():
                kept[name] = [*row[name][:-1], row[name][-1] | {MARK: True}]
            yield _json(kept)

    for path, part in parts.items():
        write_lines(path, lines(part), like=like)


def _message(message: Message) -> Message:
    """Return what chat templates expect: text that is never null, and arguments as an object."""
    _check_text(message)
    role = message.get("role", "user")
    shaped = {
        "role": "system" if role == "developer" else role,
        "content": text_of({"content": message.get("content") or message.get("refusal")}),
    }
    if isinstance(thought := message.get("reasoning_content") or message.get("reasoning"), str):
        shaped["reasoning_content"] = thought
    if message.get("tool_calls"):
        shaped["tool_calls"] = [
            ({} if call.id is None else {"id": call.id})
            | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls(message)
        ]
    return shaped | {key: message[key] for key in ("tool_call_id", "name") if message.get(key)}


def _check_text(message: Message) -> None:
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    if any(isinstance(part, dict) and "type" in part and "text" not in part for part in parts):
        raise UnfitError("with an image or another part that is not text")


def _is_plain(message: Message) -> bool:
    return len(message) == 2 and not _DATE.match(message["content"])


def _length(message: Message) -> int:
    calls_length = len(str(message["tool_calls"])) if "tool_calls" in message else 0
    return len(message["content"]) + len(message.get("reasoning_content", "")) + calls_length


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
