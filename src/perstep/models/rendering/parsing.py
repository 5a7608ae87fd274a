"""Reading what a model wrote as a message: its reasoning, its words and its tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response

from perstep.core.episode import Message, Tool
from perstep.core.steps import REASONING, reasoning_of
from perstep.models.rendering.syntaxes import ANCHOR, CallSyntax, ThoughtSyntax, response_template
from perstep.models.tools import function_of

_MALFORMED = (ValueError, KeyError, RecursionError)


class Parsed(NamedTuple):
    """A reply. If a call in it could not be read, none is made, and all stay in the content."""

    message: Message
    has_unreadable_call: bool = False


@dataclass(frozen=True)
class Parser:
    """Reads by these syntaxes, or by a response `template` of the checkpoint's or the user's."""

    thought: ThoughtSyntax
    calls: CallSyntax
    template: dict[str, Any] | None = None
    end: str = ""  # the end of a turn, with which `template` may close a field

    def parse(self, text: str, prompt: str, tools: Sequence[Tool], id_prefix: str = "") -> Parsed:
        """Read the text that follows `prompt`, less the token that ended it."""
        try:
            template, prefix = self._reading(text, prompt, tools)
            typed, end = list(map(_typed, tools)), self._expected_end(text)
            found = parse_response(text + end, template, prefix=prefix, tools=typed)
            calls = _calls(found.get("tool_calls", []), id_prefix)
        except _MALFORMED:
            return self._unreadable(text, prompt, tools)
        content, reasoning = found.get("content") or "", reasoning_of(found)
        content, reasoning = content.removesuffix(end), reasoning.removesuffix(end)
        if (tools and self.calls.opener in content) or (calls and not tools):
            return self._unreadable(text, prompt, tools)
        if calls:
            content = content.strip()
        elif self.answer_start(text, prompt) != 0:
            content = content.lstrip()
        return Parsed(_message(content, reasoning) | ({"tool_calls": calls} if calls else {}))

    def so_far(self, text: str, prompt: str, tools: Sequence[Tool]) -> Message:
        """Return as much of an unfinished reply's reasoning and words as is certain."""
        template, prefix = self._reading(text, prompt, tools)
        try:
            events = ResponseParser(template, prefix).feed(text)
        except _MALFORMED:
            events = []
        chunks: dict[str, str] = {"content": ""}
        for event in events:
            if event["field"] == "tool_calls":
                break
            chunks[event["field"]] = chunks.get(event["field"], "") + event.get("text", "")
        content = chunks["content"]
        if self.answer_start(text, prompt) != 0:
            content = content.lstrip()
        return _message(content.rstrip() if tools else content, reasoning_of(chunks).strip())

    def leaves_thought_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.thought.open)

    def answer_start(self, text: str, prompt: str) -> int | None:
        """Return where the text after a reply's opening thought starts, or None if that goes on."""
        if not (self.leaves_thought_open(prompt) or text.lstrip().startswith(self.thought.open)):
            return 0
        thought, close, _ = text.partition(self.thought.close)
        return len(thought + close) if close else None

    def _expected_end(self, text: str) -> str:
        """Return the token that ended a reply, if a template of the checkpoint's waits for it."""
        end = self.calls.end if self.calls.end and self.calls.opener in text else self.end
        return end if self.template and end in str(self.template).replace("\\", "") else ""

    def _reading(self, text: str, prompt: str, tools: Sequence[Tool]) -> tuple[dict[str, Any], str]:
        """Return the response template, and what it must know of the prompt."""
        if self.template:
            return self.template, prompt
        prefix = ANCHOR + self.thought.open if self.leaves_thought_open(prompt) else ANCHOR
        return response_template(self.thought, self.calls, bool(tools)), prefix

    def _unreadable(self, text: str, prompt: str, tools: Sequence[Tool]) -> Parsed:
        start = self.answer_start(text, prompt)
        thought, rest = (text, "") if start is None else (text[:start], text[start:])
        reasoning = thought.strip().removeprefix(self.thought.open).removesuffix(self.thought.close)
        return Parsed(_message(rest.lstrip() if thought else rest, reasoning.strip()), bool(tools))


def _message(content: str, reasoning: str) -> Message:
    return {"role": "assistant", "content": content} | ({REASONING: reasoning} if reasoning else {})


def _calls(found: Any, id_prefix: str) -> list[dict[str, Any]]:
    """Return the calls in the record's shape, or raise `ValueError` if one is no call."""
    functions = [function_of(call.get("function", call)) for call in _flat(found)]
    return [
        {"id": f"{id_prefix}{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]


def _flat(found: Any) -> list[dict[str, Any]]:
    if isinstance(found, list):
        return [call for item in found for call in _flat(item)]
    if not isinstance(found, dict):
        raise ValueError(f"a call must be an object, not {json.dumps(found):.60}")
    return [found]


def _typed(tool: Tool) -> Any:
    """Return a tool with each argument's `$ref` followed, since its type is read from there."""
    function = tool.get("function", tool)
    parameters = function.get("parameters") or {}
    definitions = parameters.get("$defs", {})

    def followed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if "anyOf" in schema:
            return {"anyOf": list(map(followed, schema["anyOf"]))}
        return definitions.get(str(schema.get("$ref")).rpartition("/")[2], schema)

    properties = {key: followed(value) for key, value in parameters.get("properties", {}).items()}
    return {"name": function.get("name"), "parameters": {"properties": properties}}
