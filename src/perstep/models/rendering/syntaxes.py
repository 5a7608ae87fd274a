"""How model families mark their reasoning and their tool calls, as parts of response templates.

A response template is what `transformers.parse_response` reads a reply by. No family is known by
its name: a chat template is asked to write a call, and the syntax that reads it back is taken.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
import re
from typing import Any, NamedTuple

ANCHOR = "\ufdd1"  # where a reply starts, in the prefix that the parser is given


class ThoughtSyntax(NamedTuple):
    """What opens and closes a thought, and what comes between it and the answer."""

    open: str
    close: str
    gap: str = ""


class CallSyntax(NamedTuple):
    """A way to write tool calls.

    Attributes:
        opener: What every call begins with. In words, it shows that a call could not be read.
        field: The response template's `tool_calls`.
        frame: A pattern for the markup around words and calls, which is dropped.
        end: The token that ends a turn with calls, where that is not the usual one.
        also: Ways in which models write a call, though their template does not.
    """

    opener: str
    field: dict[str, Any]
    frame: str | None = None
    end: str | None = None
    also: tuple[str, ...] = ()


THINK = ThoughtSyntax("<think>", "</think>", "\n")
THOUGHTS = (
    ThoughtSyntax("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),  # gpt-oss
    ThoughtSyntax("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtSyntax("[THINK]", "[/THINK]"),  # Mistral
    THINK,
)

_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_NAMED_AND_CLOSED = _NAMED | {"closed": "{closed}"}  # one that was cut short lacks arguments
_FIRST = r"(?<=(?:\A|</think>)\s*)"
BARE_CALL = r'\s*\{\s*("type":\s*"function",\s*)?"name":'  # how a call without an opener begins
_HEAD = rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"(?:parameters|arguments)":'


def _outside_strings(pattern: str, string: str = r'"(?:[^"\\]|\\.)*+"') -> str:
    """A closing tag that an argument quotes closes nothing."""
    return f"{string}(*SKIP)(*FAIL)|{pattern}"


def _json(opening: str, closing: str, transform: Any = _NAMED, **more: Any) -> dict[str, Any]:
    ends = {"open_pattern": opening, "close_pattern": _outside_strings(closing)}
    return ends | {"content": "json", "transform": transform} | more


def _tags(opening: str, closing: str, tag: str, **options: Any) -> dict[str, Any]:
    return {
        "open_pattern": opening,
        "close_pattern": f"(?P<closed>{closing})",
        "content": "xml-inline",
        "content_args": {"tag_pattern": tag} | options,
        "transform": _NAMED_AND_CLOSED,
    }


HERMES = CallSyntax("<tool_call>", _json("<tool_call>", "</tool_call>", {"function": "{content}"}))
"""Qwen 2.5 and 3, Granite 4, SmolLM3."""

PLAIN = CallSyntax(
    "<tool_call>",
    _json(rf"<tool_call>|{_FIRST}(?={_HEAD})", "</tool_call>", {"function": "{content}"}),
    also=('{"name": "NAME", "arguments": ARGUMENTS}',),
)
"""For a template that has no syntax. A model that never learned the tags may leave them out."""

CALLS = (
    HERMES,
    CallSyntax(  # Qwen3-Coder, and Qwen3.5 on
        "<tool_call>",
        _tags(
            rf"<tool_call>\s*<function={_NAME}>",
            r"</function>\s*(?:</tool_call>|\Z)",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
        ),
    ),
    CallSyntax(  # GLM
        "<tool_call>",
        _tags(
            rf"<tool_call>{_NAME}\s*(?=<arg_key>|</tool_call>)",
            r"(?<=(?:</arg_value>|<tool_call>[\w.-]+)\s*)</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
            r"(?=\s*(?:<arg_key>|\Z))",
        ),
        end="<|observation|>",
    ),
    CallSyntax(  # Llama 3
        "<|python_tag|>",
        _json(rf"(?:<\|python_tag\|>\s*|{_FIRST}|(?<=\}});\s*){_HEAD}", r"\}\s*(?=;\s*\{|\Z)"),
        also=(
            '<|python_tag|>{"name": "NAME", "parameters": ARGUMENTS}',
            '{"type": "function", "name": "NAME", "parameters": ARGUMENTS}',
        ),
    ),
    CallSyntax(  # Mistral
        "[TOOL_CALLS]",
        _json(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
    ),
    CallSyntax(  # Mistral 7B and Nemo: a list
        "[TOOL_CALLS]",
        _json(
            r"\[TOOL_CALLS\]",
            r"(?=\[TOOL_CALLS\])",
            {"function": {"name": "{name}", "arguments": "{arguments}"}},
            transform_each=True,
        ),
    ),
    CallSyntax(  # DeepSeek R1, V3 and V3.1
        "<｜tool▁call▁begin｜>",
        _json(
            rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>{_NAME}\s*```json|{_NAME}<｜tool▁sep｜>)",
            r"(?:```\s*)?<｜tool▁call▁end｜>",
        ),
        frame="<｜tool▁calls▁(?:begin|end)｜>",
    ),
    CallSyntax(  # DeepSeek V3.2 on
        "<｜DSML｜",
        _tags(
            rf'<｜DSML｜ ?invoke name="{_NAME}">',
            r"</｜DSML｜ ?invoke>",
            r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">(?P<value>.*?)'
            r"</｜DSML｜ ?parameter>",
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        ),
        frame=r"</?｜DSML｜ ?\w*calls>",
    ),
    CallSyntax(  # Gemma 4
        "<|tool_call>",
        _json(
            rf"<\|tool_call>call:{_NAME}(?=\{{)",
            "",
            close_pattern=_outside_strings(r"<tool_call\|>", r'<\|"\|>.*?<\|"\|>'),
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        end="<|tool_response>",
    ),
    CallSyntax(  # gpt-oss
        " to=functions.",
        _json(
            rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? to=(?:functions\.)?{_NAME}"
            r"(?:<\|(?:channel|constrain)\|>|[\w ])*<\|message\|>",
            r"<\|call\|>",
        ),
        frame=r"(?:<\|start\|>assistant)?<\|channel\|>(?:final|commentary)"
        r"(?:<\|constrain\|>|[\w ])*<\|message\|>|<\|end\|>",
        end="<|call|>",
        also=("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",),
    ),
)


def response_template(thought: ThoughtSyntax, calls: CallSyntax, has_tools: bool) -> dict[str, Any]:
    """Return a whole response template. Where no tool is offered, nothing is a call."""
    words: dict[str, Any] = {"content_args": {"strip": False}, "repeats": True, "join": ""}
    fields = {
        "content": words | ({"close_pattern": calls.frame} if calls.frame else {}),
        "reasoning_content": {
            "open_pattern": f"(?:{re.escape(thought.gap.strip())})?{re.escape(thought.open)}",
            "close": thought.close,
            "repeats": True,
            "join": "\n",
        },
    }
    if has_tools:
        fields["tool_calls"] = calls.field | {"repeats": True}
    return {"start_anchor": ANCHOR, "fields": fields}
