"""What a caller requires of one reply, in the terms of OpenAI's API."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from perstep.core.episode import Tool
from perstep.core.protocols import ModelError

Schema: TypeAlias = dict[str, Any]
Entry: TypeAlias = dict[str, Any]
"""One token's `token`, `logprob`, `bytes` and `top_logprobs`."""

ANY_OBJECT: Schema = {"type": "object"}
LOGPROBS = "token_logprobs"  # in a step's meta, if they were asked for: an `Entry` for each token

# llguidance has limits of its own, but past these it can take minutes or overflow its stack.
MOST_CHARACTERS = 200_000  # of one schema
MOST_PARTS = 2000  # its keys and items, less the values of an `enum`
LONGEST_PATTERN = 500

# Free white space would let a model write it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class FormatError(ModelError):
    """A reply cannot be held to its format."""


class ReplyFormat(BaseModel):
    """An environment gives it as `info["reply_format"]`.

    Attributes:
        json_schema: What an answer in words must fit. A reply may call tools instead.
        strict: Whether a keyword of it that cannot be enforced is an error, or is ignored.
        tool_choice: With either value, a call is well formed and names a tool that is offered. Its
            arguments fit the tool's schema if the tool is `strict` or the call is "required".
        start: Words that the answer goes on from.
        may_think: Whether a local model that thinks may do so first.
        top_logprobs: Asks for each token's log-prob, and for those of so many of the likeliest.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    json_schema: Schema | None = None
    strict: bool = False
    tool_choice: Literal["auto", "required"] | None = None
    parallel_tool_calls: bool = True
    start: str = ""
    may_think: bool = True
    top_logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def constrains(self) -> bool:
        is_free = self.json_schema is None and self.tool_choice is None
        return not (is_free and self.parallel_tool_calls)


FREE = ReplyFormat()
_requested: ContextVar[ReplyFormat] = ContextVar("requested_format", default=FREE)


@contextmanager
def requesting_format(wanted: ReplyFormat | None) -> Iterator[None]:
    """Hold for the conversation that acts within this block, through whatever wraps it."""
    before = _requested.set(wanted or FREE)
    try:
        yield
    finally:
        _requested.reset(before)


def requested_format() -> ReplyFormat:
    return _requested.get()


def is_strict(tool: Tool) -> bool:
    return tool.get("function", tool).get("strict") is True


def parameters_of(tool: Tool) -> Schema:
    """Return the schema of a tool's arguments, which are always an object."""
    given = tool.get("function", tool).get("parameters")
    none = {"properties": {}, "additionalProperties": False}
    return (given if given and isinstance(given, dict) else none) | ANY_OBJECT


def json_rule(schema: Schema, strict: bool) -> str:
    """Return the Lark for JSON that fits a schema."""
    options = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def fault_of(schema: Schema, strict: bool) -> str:
    """Return why a schema cannot be enforced, or "". It needs no model."""
    rule = json_rule(schema, strict)
    if len(rule) > MOST_CHARACTERS:
        return f"it has over {MOST_CHARACTERS:,} characters"
    parts = list(_parts(schema))
    if len(parts) > MOST_PARTS:
        return f"it has over {MOST_PARTS:,} keys and items"
    patterns = [value for key, value in parts if key == "pattern" and isinstance(value, str)]
    patterns += [key for key, _ in parts]  # those of `patternProperties`
    if max(map(len, patterns), default=0) > LONGEST_PATTERN:
        return f"it has a pattern or a key of over {LONGEST_PATTERN} characters"
    return _fault(rule)


def require_enforceable(wanted: ReplyFormat, tools: Sequence[Tool]) -> None:
    """Raise `FormatError` for a schema that is invalid or too costly, or strict and unsupported."""
    if wanted.json_schema is not None and (fault := fault_of(wanted.json_schema, wanted.strict)):
        raise FormatError(f"the schema of the answer cannot be enforced: {fault}")
    for tool in filter(is_strict, tools):
        if fault := fault_of(parameters_of(tool), True):
            name = tool.get("function", tool).get("name")
            raise FormatError(f"the schema of the tool {name!r:.70} cannot be enforced: {fault}")


def _parts(schema: Schema) -> Iterator[tuple[str, Any]]:
    left = list(schema.items())
    while left:
        key, value = left.pop()
        yield key, value
        if isinstance(value, dict):
            left += value.items()
        elif isinstance(value, list):
            left += [("", item) for item in value if key != "enum" or isinstance(item, dict | list)]


@lru_cache(maxsize=512)
def _fault(rule: str) -> str:
    try:
        from llguidance import LLMatcher
    except ModuleNotFoundError:  # only the core is installed, so a server enforces the schema
        return ""
    return brief(LLMatcher.validate_grammar(f"start: {rule}"))


def brief(error: str) -> str:
    """Leave out where in the grammar llguidance met an error, since no caller wrote that."""
    lines = error.rpartition("JSON schema: ")[2].splitlines() or [""]
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return " ".join([lines[0], *causes[:1]])[:300]
