"""Tool calls as plain text, for a chat template that has no way to write them, and in prompts."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from perstep.core.episode import Message, Tool, text_of, valid_text

EXAMPLE = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'

_TAGGED = re.compile(r'<tool_call>((?:"(?:[^"\\]|\\.)*+"|.)*?)(?:</tool_call>|$)', re.DOTALL)


def parse(text: str, id_prefix: str) -> Message:
    """Read text in which a person or a judge wrote calls like `EXAMPLE`, or which is one bare call.

    What is not a well-formed call stays in the content. A model's replies are read by its renderer.
    """
    functions = []

    def take(written: str, otherwise: str) -> str:
        try:
            functions.append(function_of(from_json(written.strip(), allow_inf_nan=False)))
        except ValueError:
            return otherwise
        return ""

    content = _TAGGED.sub(lambda match: take(match[1], match[0]), text)
    if not functions and ('"arguments"' in text or '"parameters"' in text):
        content = take(text, text)
    if not functions:
        return {"role": "assistant", "content": text}
    calls = [
        {"id": f"{id_prefix}{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": content.strip(), "tool_calls": calls}


def function_of(call: Any) -> dict[str, str]:
    """Return a call's name, and its arguments as JSON. Raise `ValueError` if it is no call."""
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("a call must be an object with a name")
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    if isinstance(arguments, str):
        arguments = from_json(arguments, allow_inf_nan=False)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return {"name": call["name"], "arguments": valid_text(written)}


def with_object_arguments(message: Message) -> Message:
    """Decode the calls' arguments. Templates encode them again, which would double the quoting."""
    if not message.get("tool_calls"):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments)
        calls.append(call | {"function": {"name": function.get("name"), "arguments": arguments}})
    return message | {"tool_calls": calls}


def with_offer(messages: Sequence[Message], tools: Sequence[Tool], example: str) -> list[Message]:
    """Add the tools' schemas to the system prompt, with an example of a call."""
    rest = list(messages)
    system = [text_of(rest.pop(0))] if rest and rest[0]["role"] == "system" else []
    schemas = "\n".join(_dumps(tool.get("function", tool)) for tool in tools)
    offer = f"You can call these tools:\n{schemas}\nTo call one, write {example}"
    return [{"role": "system", "content": "\n\n".join([*system, offer])}, *rest]


def results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield the messages, with each run of results as one of the user's."""
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>{text_of(result)}</tool_response>" for result in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from run


def calls_as_text(message: Message, margin: str = "") -> Message:
    """Write a turn's calls after its words, with `margin` inside their tags."""
    if not (calls := message.get("tool_calls")):
        return message
    tagged = (f"<tool_call>{margin}{_dumps(c['function'])}{margin}</tool_call>" for c in calls)
    content = "\n".join(filter(None, [message["content"].removesuffix("\n"), *tagged]))
    return {key: v for key, v in message.items() if key != "tool_calls"} | {"content": content}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
