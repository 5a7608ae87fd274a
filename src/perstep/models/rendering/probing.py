"""Finding out what a chat template can write, by having it write short conversations."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from jinja2 import TemplateError

from perstep.core.episode import Message, Tool
from perstep.core.sequences import shared_length
from perstep.core.steps import calls
from perstep.models.rendering.parsing import Parser
from perstep.models.rendering.shaping import CallShape, with_calls, with_reasoning
from perstep.models.rendering.syntaxes import CALLS, HERMES, PLAIN, THINK, THOUGHTS

Apply: TypeAlias = Callable[[Sequence[Message], Sequence[Tool], bool], str]
"""Messages, tools, and whether to open the assistant's next turn, to the template's text."""

QUESTION = {"role": "user", "content": "probe_question"}
ANSWER = {"role": "assistant", "content": "probe_answer"}
_PROPERTIES = {"text": {"type": "string", "description": "Any."}}
TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_schema",
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["text"]},
    },
}


class Abilities(NamedTuple):
    """What a template shows. The renderer writes all else into the messages' text.

    Attributes:
        parser: What reads the replies that it writes.
        calls: How it must be given calls, or None if it has no syntax that can be read.
    """

    parser: Parser
    calls: CallShape | None
    system: bool
    schemas: bool
    results: bool
    reasoning: bool


def call(name: str = "probe_tool", **arguments: Any) -> Message:
    """Return a turn that makes one call."""
    made = {"id": "call_0", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [made]}


def probe(apply: Apply, tokens: str, response_template: dict[str, Any] | None) -> Abilities:
    """`tokens` has the template's source and the tokenizer's added tokens."""

    def text(*messages: Message, tools: Sequence[Tool] = (TOOL,), opens: bool = False) -> str:
        try:
            return apply(messages, tools, opens)
        except (TemplateError, TypeError, ValueError):
            return ""

    thought = next((one for one in THOUGHTS if one.open in tokens), THINK)
    end = (
        text(QUESTION, ANSWER).partition(ANSWER["content"])[2].strip() if response_template else ""
    )
    parsers = [Parser(thought, syntax) for syntax in CALLS]
    parser, shape = _calling(text, parsers)
    offer = text(QUESTION, opens=True)
    schemas = "probe_schema" in offer
    if not shape and schemas and HERMES.opener in offer:  # it asks for calls, but writes none
        parser = Parser(thought, HERMES)
    elif not shape and not response_template:
        parser, schemas = Parser(thought, PLAIN), False
    elif not shape:
        parser = Parser(thought, PLAIN, response_template, end)
        shape = _calling(text, [parser])[1]
    turn: Message = with_calls(call(text="x"), shape) if shape else ANSWER
    call_id = turn["tool_calls"][0]["id"] if shape else "call_0"
    result = {"role": "tool", "tool_call_id": call_id, "content": "probe_result"}
    reasoned = with_reasoning(turn, "probe_thought")
    return Abilities(
        Parser(thought, parser.calls, response_template, end),
        shape,
        system="probe_rule"
        in text({"role": "system", "content": "probe_rule"}, QUESTION, tools=()),
        schemas=schemas,
        results=bool(shape or schemas) and "probe_result" in text(QUESTION, turn, result),
        reasoning="probe_thought" in text(QUESTION, reasoned),
    )


def _calling(text: Callable[..., str], parsers: list[Parser]) -> tuple[Parser, CallShape | None]:
    """Return the parser that reads the template's call back, and the shape that it wants."""
    made, prompt = call(text="probe_value"), text(QUESTION, opens=True)
    ending = text(QUESTION, ANSWER).partition(ANSWER["content"])[2]
    for flags in product([False, True], repeat=2):
        shape = CallShape(*flags)
        whole = text(QUESTION, with_calls(made, shape)).removesuffix(ending)
        start = shared_length(prompt, whole)
        if start < len(prompt):  # the prompt opens a thought which this turn does not have
            start = whole.rfind(QUESTION["content"])
        for parser in parsers:
            turn = whole[start:].removesuffix(parser.calls.end or "")
            read = calls(parser.parse(turn, whole[:start], [TOOL]).message)
            if [one[:2] for one in read] == [one[:2] for one in calls(made)]:
                return parser, _with_limits(text, shape)
    return parsers[0], None


def _with_limits(text: Callable[..., str], shape: CallShape) -> CallShape:
    """Add whether a turn may have several calls, and words before them."""
    [first], [second] = (call(text=value)["tool_calls"] for value in ("probe_1", "probe_2"))
    both = with_calls(call() | {"tool_calls": [first, second | {"id": "call_1"}]}, shape)
    worded = with_reasoning(with_calls(call(text="probe_1") | ANSWER, shape), "probe_thought")
    words = text(QUESTION, worded).partition("probe_1")[0]
    return shape._replace(
        parallel="probe_2" in text(QUESTION, both), words=ANSWER["content"] in words
    )
