"""A reply's format as a grammar, in llguidance's Lark: any thought, and then words or calls.

How a call is spelt comes from the chat template, which is asked to write calls with marks in them.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from perstep.core.episode import Tool
from perstep.core.errors import InputError
from perstep.models.rendering import probing
from perstep.models.rendering.parsing import Parser
from perstep.models.rendering.syntaxes import BARE_CALL, PLAIN
from perstep.models.reply_format import (
    ANY_OBJECT,
    MOST_CHARACTERS,
    FormatError,
    ReplyFormat,
    Schema,
    fault_of,
    is_strict,
    json_rule,
    parameters_of,
    require_enforceable,
)

if TYPE_CHECKING:
    from perstep.models.rendering.renderer import Renderer

_ANY, _SOME, _NEWLINES = "/(?s:.*)/", "/(?s:.+)/", r"/\n\n?/?"
_NAME = "probe_tool"
_ARGUMENTS = {"probe_a": "probe_1", "probe_b": 70707, "probe_c": "probe_3"}
_MARKS = r"probe_(?:tool|[abc13])|70707"
_AS_JSON = r'\{\s*"probe_a":\s*"probe_1",\s*"probe_b":\s*70707,\s*"probe_c":\s*"probe_3"\s*\}'
_MOST_ARGUMENTS = 400  # of a tool, as tags: each has a rule, and llguidance recurses along them
_REFERENCE = '"$ref": "#'
_CONSTANTS: dict[Any, list[bool | None]] = {"boolean": [True, False], "null": [None]}
_IN_LARK = {"/": r"\/", r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]"}  # a schema's classes are ASCII


class Tags(NamedTuple):
    """How arguments are written where they are no JSON object.

    Attributes:
        text: What stands between a key and a string, and what closes the string.
        other: The same for any other value, which is JSON.
        comma: What stands between one argument and the next key.
        empty: The `again` and the `end` that follow the name of a call with no arguments.
        constants: How the template writes true, false and null, which may be Python's way.
        nests: Whether lists and objects have this form within them too, with their keys sorted.
    """

    text: tuple[str, str]
    other: tuple[str, str]
    comma: str
    empty: tuple[str, str]
    constants: dict[bool | None, str]
    nests: bool


class Spelling(NamedTuple):
    """Calls are `lead` NAME `head` ARGUMENTS `end`, or have `again` before each further NAME."""

    lead: str
    head: str
    end: str
    again: str = ""
    tags: Tags | None = None


def spellings(renderer: "Renderer") -> list[Spelling]:
    """Return the template's way to write calls, and then the others that its models have."""

    def written(arguments: Mapping[str, Any]) -> str:
        turn = probing.call(**arguments)
        both = turn | {"tool_calls": [*(made := turn["tool_calls"]), made[0] | {"id": "call_1"}]}
        text = renderer.written(both if renderer.can_write(both) else turn, tools=[probing.TOOL])
        return text.rpartition(renderer.abilities.parser.thought.close)[2]

    def ending(rest: Sequence[str]) -> tuple[str, str]:
        return rest[0] if len(rest) > 1 else "", rest[-1]

    text, parser = written(_ARGUMENTS), renderer.abilities.parser
    if parser.template and not renderer.abilities.calls:  # it would not read what we write
        return []
    if re.search(_AS_JSON, text):
        lead, head, *rest = re.split(f"{_NAME}|{_AS_JSON}", text)
        again, end = ending(rest)
        also = () if _is_unknown(parser) else parser.calls.also
        others = (re.split("NAME|ARGUMENTS", other) for other in also)
        return [Spelling(lead, head, end, again), *(Spelling(a, b, c) for a, b, c in others)]
    parts = re.split(_MARKS, text)
    if len(parts) not in (8, 15) or not (found := re.match(r"\s*<[^>]*>|.", parts[3])):
        return []
    lead, head, before_text, after_text, before_other, after_other, _, *rest = parts
    close, comma = found[0], after_text.removeprefix(found[0])
    again, end = (part.removeprefix(close) for part in ending(rest))
    tags = Tags(
        text=(before_text, close),
        other=(before_other, after_other.removesuffix(comma)),
        comma=comma,
        empty=ending(written({}).split(_NAME)[1:]),
        constants={
            value: str(value) if str(value) in written({"probe_a": value}) else json.dumps(value)
            for value in (True, False, None)
        },
        nests=f"probe_1{close}]" in written({"probe_a": ["probe_1"]}),
    )
    return [Spelling(lead, head, end, again, tags)]


def grammar(renderer: "Renderer", wanted: ReplyFormat, prompt: str, tools: Sequence[Tool]) -> str:
    """Return the grammar of the replies to `prompt` that have this format."""
    require_enforceable(wanted, tools)
    writer = _Writer(renderer)
    is_required = wanted.tool_choice == "required"
    if tools and not renderer.spellings:
        raise InputError("this model's syntax for tool calls is not one that can be enforced")
    if is_required and not tools:
        raise FormatError("a call is required, but no tool is offered")
    offered = [(t.get("function", t)["name"], *_enforced(t, is_required)) for t in tools]
    has_words = not is_required and wanted.json_schema is None
    try:
        replies = [
            writer.calls(spelling, offered, wanted.parallel_tool_calls, has_words)
            for spelling in (renderer.spellings if tools else ())
        ]
    except (RecursionError, LookupError) as error:
        raise FormatError("a tool's schema has a `$ref` that cannot be followed") from error
    if wanted.json_schema is not None and not is_required:
        replies.append(writer.answer(writer.rule(json_rule(wanted.json_schema, wanted.strict))))
    elif has_words:
        replies.append(writer.answer(writer.words()))
    return "\n".join([f"start: {writer.thought(prompt)} {_either(replies)}", *writer.lines])


def _enforced(tool: Tool, is_required: bool) -> tuple[Schema, bool]:
    """Return what a tool's arguments are held to, and whether strictly."""
    schema = parameters_of(tool)
    if is_strict(tool):
        return schema, True
    return schema if is_required and not fault_of(schema, False) else ANY_OBJECT, False


class _Writer:
    """Each method returns an expression, and adds the rules that it names to `lines`.

    llguidance's lexer takes the longest match and never backs up. So free text is one terminal
    together with the text that ends it.
    """

    def __init__(self, renderer: "Renderer") -> None:
        self._renderer, self._parser = renderer, renderer.abilities.parser
        self._special = renderer.vocabulary.special
        self.lines: list[str] = []
        self._names, self._size = dict[str, str](), 0
        self._numbers = count()

    def rule(self, body: str, prefix: str = "rule") -> str:
        """With a `prefix` in capitals it is a terminal."""
        if body not in self._names:
            self._names[body] = self.define(self.new_name(prefix), body)
        return self._names[body]

    def new_name(self, prefix: str = "rule") -> str:
        return f"{prefix}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        self.lines.append(f"{name}: {body}")
        self._size += len(body)
        if self._size > 5 * MOST_CHARACTERS:
            raise FormatError("the schemas are too large to enforce")
        return name

    def literal(self, text: str) -> str:
        atoms = self._atoms(text)
        return " ".join(
            f"<[{self._special[atom]}]>" if atom in self._special else _quoted(atom)
            for atom in atoms
        )

    def until(self, closing: str, mark: str, within: str = _ANY) -> str:
        """Text that fits `within` and does not hold `mark`, and then `closing`, which does."""
        first = self._atoms(closing)[0]
        ending = "" if first in self._special else first
        if mark in ending:
            ending = ending[: ending.index(mark) + len(mark)]
        beyond = _SOME if ending.endswith(mark) else _ANY
        body = f"(({within}) {_quoted(ending)}) & ~({_ANY} {_quoted(mark)} {beyond})"
        return f"{self.rule(body, 'TEXT')} {self.literal(closing.removeprefix(ending))}"

    def thought(self, prompt: str) -> str:
        opening, close, gap = self._parser.thought
        rest = f"{self.until(close, close)} {self.literal(gap.strip()) or _NEWLINES}"
        if self._parser.leaves_thought_open(prompt):
            return rest
        if self._renderer.thinks and not prompt.rstrip().endswith(close):
            return f"{_NEWLINES} ({self.literal(opening)} {rest})?"
        return ""

    def answer(self, body: str) -> str:
        return f"{self.literal(self._renderer.words_lead)} {body}"

    def words(self) -> str:
        """Text in which the parser finds no call."""
        opener = _quoted(self._opener)
        return self.rule(f"{self._prose} & ~({_ANY} {opener} {_ANY})", "TEXT")

    def calls(
        self,
        spelling: Spelling,
        tools: Sequence[tuple[str, Schema, bool]],
        is_parallel: bool,
        has_words: bool,
    ) -> str:
        """Calls of these tools. If it `has_words`, those may come first."""
        full, empty = [], []
        for name, schema, strict in tools:
            if spelling.tags:
                arguments = _Arguments(self, spelling.tags, schema, strict)
                body, may_be_empty = arguments.of(schema)
            else:
                body, may_be_empty = self.rule(json_rule(schema, strict)), False
            if body:
                full.append(f"{_quoted(name)} {self.literal(spelling.head)} {body}")
            if may_be_empty:
                empty.append(_quoted(name))
        kinds = [(full, (spelling.again, spelling.end))]
        if spelling.tags:
            kinds.append((empty, spelling.tags.empty))
        ruled = [(self.rule(_either(ways)), after) for ways, after in kinds if ways]
        more = _either(f"{rule} {self.literal(again)}" for rule, (again, _) in ruled)
        last = _either(f"{rule} {self.literal(end)}" for rule, (_, end) in ruled)
        before = f"{more}*" if is_parallel and spelling.again else ""
        return f"{self._lead(spelling.lead, has_words)} {before} {last}"

    def _lead(self, lead: str, has_words: bool) -> str:
        opener, bare = self._opener, lead.lstrip("\n")
        if has_words and opener in bare and not self._renderer.words_lead:
            return self.until(bare, opener, self._prose)
        if not has_words and bare.startswith("{"):  # in the lexemes of an answer in JSON
            return " ".join(map(_quoted, re.findall(r'"\w+"|: |.', bare)))
        return f"{_NEWLINES if bare != lead else ''} {self.literal(bare)}"

    @property
    def _opener(self) -> str:
        if _is_unknown(self._parser) and (own := self._renderer.spellings):
            return own[0].lead.partition("{")[0].lstrip() or self._parser.calls.opener
        return self._parser.calls.opener

    @property
    def _prose(self) -> str:
        is_bare = any(spelling.lead.startswith("{") for spelling in self._renderer.spellings)
        return f"{_ANY} & ~(/{BARE_CALL}/ {_ANY})" if is_bare else _ANY

    def _atoms(self, text: str) -> list[str]:
        """Split a text into its special tokens and what lies between them."""
        found = sorted((token for token in self._special if token in text), key=len, reverse=True)
        pattern = "|".join(map(re.escape, found)) or "(?!)"
        return list(filter(None, re.split(f"({pattern})", text)))


class _Arguments:
    """One tool's arguments as tags, in the order of its schema."""

    def __init__(self, writer: _Writer, tags: Tags, root: Schema, strict: bool) -> None:
        self._writer, self._tags, self._strict = writer, tags, strict
        self._root, self._count = root, 0
        self._referred: dict[tuple[str, bool], str] = {}

    def of(self, schema: Schema) -> tuple[str, bool]:
        """Return one or more arguments, if there can be any, and whether there may be none."""
        writer, comma = self._writer, self._writer.literal(self._tags.comma)
        required, extra = schema.get("required", ()), schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        properties |= {key: extra for key in required if key not in properties}
        if not properties and extra is not False and "properties" not in schema:
            one = writer.rule(rf"/[\w.-]+/ {self._value(extra, True)}")
            return f"{one} ({comma} {one})*", True
        self._count += len(properties)
        if self._count > _MOST_ARGUMENTS:
            raise FormatError(f"a tool with over {_MOST_ARGUMENTS} arguments cannot be enforced")
        rest, may_end = "", True
        for key in reversed(sorted(properties) if self._tags.nests else properties):
            if properties[key] is False:
                continue
            following = f"({comma} {rest}){'?' if may_end else ''}" if rest else ""
            ways = [f"{_quoted(key)} {self._value(properties[key], True)} {following}"]
            if key in required:
                may_end = False
            elif rest:
                ways.append(rest)
            rest = writer.rule(_either(ways))
        return rest, may_end

    def _value(self, schema: Any, has_key: bool) -> str:
        """All that follows a key, or else an item of a list."""
        schema = schema if isinstance(schema, dict) else {}
        kind, own = schema.get("type"), schema.keys() - {"description", "title", "default"}
        if own == {"$ref"}:
            return self._reference(schema["$ref"], has_key)
        if own == {"allOf"} and len(schema["allOf"]) == 1:
            return self._value(schema["allOf"][0], has_key)
        if own in ({"anyOf"}, {"oneOf"}):
            return _either(self._value(one, has_key) for one in schema[own.pop()])
        if not own:
            return _either([self._string(schema, has_key), self._other(self._json({}), has_key)])
        if listed := [schema["const"]] if "const" in schema else schema.get("enum"):
            return _either(self._constant(one, has_key) for one in listed)
        if isinstance(kind, list):
            return _either(self._value(schema | {"type": one}, has_key) for one in kind)
        if kind in _CONSTANTS:
            return _either(self._constant(one, has_key) for one in _CONSTANTS[kind])
        if kind == "string":
            return self._string(schema, has_key)
        return self._other(self._nested(schema) or self._json(schema), has_key)

    def _reference(self, path: str, has_key: bool) -> str:
        if (key := (path, has_key)) not in self._referred:
            rule = self._referred[key] = self._writer.new_name()
            target: Any = self._root
            for step in unquote(path).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
            self._writer.define(rule, self._value(target, has_key))
        return self._referred[key]

    def _nested(self, schema: Schema) -> str | None:
        if self._tags.nests and schema.get("type") == "object":
            body, may_be_empty = self.of(schema)
            return f'"{{" ({body}){"?" if may_be_empty else ""} "}}"' if body else '"{}"'
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        is_list = schema.get("type") == "array" and "prefixItems" not in schema and most != 0
        if not (self._tags.nests and is_list):
            return None
        item = self._writer.rule(self._value(schema.get("items"), False))
        times = f"{{{max(0, least - 1)},{most - 1 if most else ''}}}"
        more = "" if most == 1 else f'("," {item}){times}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _constant(self, value: Any, has_key: bool) -> str:
        if isinstance(value, str):
            return self._string({}, has_key, _quoted(value))
        texts = [json.dumps(value)]
        if isinstance(value, bool | None):
            texts.append(self._tags.constants[value])
        return self._other(_either(map(_quoted, dict.fromkeys(texts))), has_key)

    def _string(self, schema: Schema, has_key: bool, within: str = _ANY) -> str:
        if schema.keys() & {"minLength", "maxLength"}:
            within = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if pattern := schema.get("pattern"):
            inner = re.sub(r"\\.|/", lambda found: _IN_LARK.get(found[0], found[0]), pattern)
            before = "" if pattern.startswith("^") else _ANY
            after = "" if pattern.endswith("$") else _ANY
            within += f" & ({before} /{inner.removeprefix('^').removesuffix('$')}/ {after})"
        before, close = self._tags.text
        opening = self._writer.literal(before if has_key else close)
        return f"{opening} {self._writer.until(close, close.strip(), within)}"

    def _other(self, body: str, has_key: bool) -> str:
        before, after = map(self._writer.literal, self._tags.other if has_key else ("", ""))
        return f"{before} {body} {after}"

    def _json(self, schema: Schema) -> str:
        """A part of the schema takes the whole along, if it refers to that."""
        if _REFERENCE in json.dumps(schema):
            moved = json.dumps(schema | {"$defs": {"root": self._root}})
            schema = json.loads(moved.replace(_REFERENCE, f"{_REFERENCE}/$defs/root"))
        return self._writer.rule(json_rule(schema, self._strict))


def _is_unknown(parser: Parser) -> bool:
    """Say whether calls are in a syntax that only a response template knows."""
    return parser.calls is PLAIN and bool(parser.template)


def _either(ways: Iterable[str]) -> str:
    return f"({' | '.join(ways)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
