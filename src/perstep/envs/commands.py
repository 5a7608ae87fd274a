"""Reading code out of a reply: from a fenced block, or from a call to a tool that runs it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from perstep.episode import Tool
from perstep.steps import Call, calls

PYTHON = ("python", "python3", "py")
MAX_CALLS = 8

_FENCED = re.compile(
    r"```[ \t]*(\w*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)


class Block(NamedTuple):
    """Code, and where in the reply it starts."""

    code: str
    start: int


def said(reply: str) -> Block:
    """Return the reply after any thinking."""
    text = reply.rpartition("</think>")[2]
    return Block(text, len(reply) - len(text))


def blocks(reply: str, languages: Collection[str]) -> list[Block]:
    """Return the fenced blocks in these languages, after any thinking. The last may be open."""
    found = _FENCED.finditer(reply, said(reply).start)
    return [Block(match[2], match.start(2)) for match in found if match[1].lower() in languages]


class Runner(NamedTuple):
    """A tool that takes one text."""

    name: str
    argument: str
    description: str

    @property
    def schema(self) -> Tool:
        properties = {self.argument: {"type": "string"}}
        parameters = {"type": "object", "properties": properties, "required": [self.argument]}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @property
    def usage(self) -> str:
        """The answer to a call that cannot be run."""
        return (
            f"Error: call {self.name} with one string, {self.argument}, "
            f"and at most {MAX_CALLS} times a turn."
        )

    def texts(self, action: str) -> list[str | None]:
        """Return the text of each of the action's calls, or None for one that cannot be run."""
        made = calls({"tool_calls": getattr(action, "tool_calls", ())})
        return [self._text(call) if i < MAX_CALLS else None for i, call in enumerate(made)]

    def _text(self, call: Call) -> str | None:
        fits = call.name == self.name and isinstance(call.arguments, dict)
        text = call.arguments.get(self.argument) if fits else None
        return text if isinstance(text, str) else None
