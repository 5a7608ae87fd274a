"""Tool calls as text: reading them from a reply, and writing them where a template would not."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from perstep.episode import Message, Tool, text_of

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)  # $: a stop string
_OFFER = """\
You can call these tools:
{schemas}
To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>"""


def parse(reply: str, id_prefix: str) -> Message:
    """Return a reply as a message. What is not a well-formed call stays in the content.

    A call is a JSON object in `<tool_call>` tags, or one that makes up the whole reply.
    """
    functions = []

    def take(text: str, otherwise: str) -> str:
        if function := _function(text):
            functions.append(function)
        return "" if function else otherwise

    content = _TAGGED.sub(lambda match: take(match[1], match[0]), reply)
    content = content if functions else take(reply, reply)
    if not functions:
        return {"role": "assistant", "content": reply}
    calls = [
        {"id": f"{id_prefix}{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": content.strip(), "tool_calls": calls}


def with_object_arguments(message: Message) -> Message:
    """Decode the calls' arguments. Templates encode them again, which would double the quoting."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments)
        calls.append(call | {"function": {"name": function.get("name"), "arguments": arguments}})
    return message | {"tool_calls": calls}


def as_plain_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Write schemas, calls and results into system, assistant and user text."""
    plain: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>{text_of(result)}</tool_response>" for result in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_written_out, run)
    if not tools:
        return plain
    schemas = "\n".join(_dumps(tool.get("function", tool)) for tool in tools)
    system = [text_of(plain.pop(0))] if plain and plain[0]["role"] == "system" else []
    content = "\n\n".join([*system, _OFFER.format(schemas=schemas)])
    return [{"role": "system", "content": content}, *plain]


def _with_calls_written_out(message: Message) -> Message:
    calls = message.get("tool_calls") or ()
    parts = [
        message["content"],
        *(f"<tool_call>{_dumps(c['function'])}</tool_call>" for c in calls),
    ]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _function(text: str) -> dict[str, str] | None:
    try:
        call = from_json(text.strip(), allow_inf_nan=False)
    except ValueError:
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(arguments, allow_inf_nan=False)
    if not isinstance(arguments, dict):
        return None
    return {"name": call["name"], "arguments": _dumps(arguments)}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
