"""Reading a reply: what it says after thinking, its fenced blocks, and its calls to a tool."""

import re
from collections.abc import Collection
from typing import NamedTuple

from perstep.core.episode import Message, Tool, content_of
from perstep.core.steps import Call, answer_span, calls
from perstep.envs.base import schema

PYTHON = ("python", "python3", "py")

_FENCED = re.compile(
    r"```[ \t]*(\w*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)


class Block(NamedTuple):
    """A part of a reply, and where it starts."""

    text: str
    start: int


def said(reply: str) -> Block:
    """Return the reply without its thinking. A thought that never ends says nothing."""
    part = answer_span(reply)
    return Block(reply[part], part.start)


def words(reply: str | Message) -> str:
    """Return what a reply says, without its thinking, its tool calls or its margins."""
    text = reply if isinstance(reply, str) else content_of(reply)
    return said(text).text.strip()


def is_garbled(action: str) -> bool:
    """Say whether a reply has a call that could not be parsed, and so stayed in its text."""
    return getattr(action, "has_unreadable_call", False) or "<tool_call>" in said(action).text


def blocks(reply: str, languages: Collection[str]) -> list[Block]:
    """Return the fenced blocks in these languages, after any thinking. The last may be open."""
    text, start = said(reply)
    found = _FENCED.finditer(reply, start, start + len(text))
    return [Block(match[2], match.start(2)) for match in found if match[1].lower() in languages]


class TextTool(NamedTuple):
    """A tool that takes one text."""

    name: str
    argument: str
    description: str
    most: int = 8  # calls a turn

    @property
    def schema(self) -> Tool:
        properties = {self.argument: {"type": "string"}}
        parameters = {"type": "object", "properties": properties, "required": [self.argument]}
        return schema(self.name, self.description, parameters)

    @property
    def usage(self) -> str:
        """The answer to a call that cannot be run."""
        return (
            f"Error: call {self.name} with one string, {self.argument}, "
            f"and at most {self.most} times a turn."
        )

    def texts(self, action: str) -> list[str | None]:
        """Return the text of each of the action's calls, or None for one that cannot be run."""
        made = calls({"tool_calls": getattr(action, "tool_calls", ())})
        texts = [self._text(call) if i < self.most else None for i, call in enumerate(made)]
        return texts + [None] * is_garbled(action)

    def _text(self, call: Call) -> str | None:
        fits = call.name == self.name and isinstance(call.arguments, dict)
        text = call.arguments.get(self.argument) if fits else None
        return text if isinstance(text, str) else None
