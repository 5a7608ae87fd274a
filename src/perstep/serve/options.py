"""What a request asks of the sampling. Each option is followed, refused or warned of."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from perstep.core.episode import Message, Tool, text_of
from perstep.core.errors import explain, log
from perstep.formats.records import Object
from perstep.models.reply_format import (
    ANY_OBJECT,
    FormatError,
    ReplyFormat,
    Schema,
    fault_of,
    is_strict,
    require_enforceable,
)
from perstep.serve import responses
from perstep.serve.ask import Ask, RequestError

MOST_CHOICES = 64

_READ = {"messages", "input", "instructions", "tools", "functions", "stream"}
_OF_NO_EFFECT = {  # on the reply
    *"model user metadata store service_tier safety_identifier include".split(),
    *"prompt_cache_key prompt_cache_retention prompt_cache_options".split(),
}
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "background": False,
    "truncation": "disabled",
}
_ITEMS = (None, "message", "function_call", "function_call_output", "reasoning")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _rounded(temperature: float) -> float:
    """Next to zero it would overflow the logits, and with that fail everyone in the batch."""
    return temperature if temperature >= 1e-5 else 0.0


def _function(tool: Any) -> Any:
    return tool.get("function", tool) if isinstance(tool, dict) else tool


def _as_choice(given: Any) -> Any:
    """The chat API nests a named function, and `allowed_tools`, a level deeper than the other."""
    if not isinstance(given, dict):
        return {"mode": given}
    if given.get("type") == "allowed_tools":
        return given.get("allowed_tools", given)
    return {"mode": "required", "tools": [given], "is_named": True}


class _Function(BaseModel):
    name: str


class _Choice(BaseModel):
    """Whether a tool must be called, and which may be, if not all."""

    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[Annotated[_Function, BeforeValidator(_function)]] | None = None
    is_named: bool = False


class _Format(BaseModel):
    """The form of a reply. The chat API nests the schema one level deeper than the other."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    layout: Schema | None = Field(
        None, validation_alias=AliasChoices("schema", AliasPath("json_schema", "schema"))
    )
    strict: bool | None = Field(
        None, validation_alias=AliasChoices("strict", AliasPath("json_schema", "strict"))
    )

    @property
    def json_schema(self) -> Schema | None:
        return None if self.type == "text" else self.layout or ANY_OBJECT

    @property
    def instruction(self) -> str:
        fitting = f" that fits this schema: {json.dumps(self.layout)}" if self.layout else "."
        return f"Give your final answer as nothing but a JSON object{fitting}"


class Options(BaseModel):
    """The options that perstep can follow. Any others are its extras."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0, le=100), AfterValidator(_rounded)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tokens: int | None = Field(
        None,
        ge=1,
        validation_alias=AliasChoices("max_completion_tokens", "max_output_tokens", "max_tokens"),
    )
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = []
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    tool_choice: Annotated[_Choice, BeforeValidator(_as_choice)] = _Choice()
    parallel_tool_calls: bool = True
    may_think: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stream_options: Object = {}
    previous_response_id: str | None = None
    response_format: _Format = _Format()

    @classmethod
    def of(cls, ask: Ask) -> Self:
        body = ask.dialect.options(ask.body)
        given = {
            key: value
            for key, value in body.items()
            if key not in _READ | _OF_NO_EFFECT and value not in (None, [], {}, _NEUTRAL.get(key))
        }
        try:
            options = cls.model_validate(given)
        except ValidationError as error:
            raise RequestError(explain(error)) from error
        if wanted := _impossible(ask, options):
            raise RequestError(f"perstep cannot give {wanted}", code="unsupported_parameter")
        return options

    def shape(self, ask: Ask) -> None:
        """Leave a request the tools that may be called, and show the model any schema."""
        choice = self.tool_choice
        offered = {tool["function"]["name"] for tool in ask.tools}
        names = offered if choice.tools is None else {tool.name for tool in choice.tools}
        if names - offered or (choice.mode == "required" and not names):
            raise RequestError("tool_choice asks for a tool that is not among the tools")
        kept = [] if choice.mode == "none" else ask.tools
        ask.tools = _marked([tool for tool in kept if tool["function"]["name"] in names], ask.body)
        if self.response_format.type != "text":
            ask.messages = _instructed(ask.messages, self.response_format.instruction)
        try:
            require_enforceable(self.reply_format(ask), ask.tools)
        except FormatError as error:
            raise RequestError(str(error), code="invalid_json_schema") from error

    def reply_format(self, ask: Ask) -> ReplyFormat:
        """Return what the replies to a request must be, once it has been shaped."""
        choice, schema = self.tool_choice, self.response_format.json_schema
        is_required = choice.mode == "required"
        if ask.start and (is_required or schema):
            raise RequestError("a prefill cannot go with a required call or a schema")
        is_single = choice.is_named or not self.parallel_tool_calls
        is_held = bool(ask.tools) and (
            is_single or choice.tools is not None or any(map(is_strict, ask.tools))
        )
        return ReplyFormat(
            json_schema=schema,
            strict=bool(self.response_format.strict),
            tool_choice="required" if is_required else "auto" if is_held else None,
            parallel_tool_calls=not (is_held and is_single),
            start=ask.start,
            may_think=self.may_think,
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )


def _marked(tools: list[Tool], body: Object) -> list[Tool]:
    """Give `strict` back to the tools of an API whose shape is not the record's."""
    given = (tool for tool in body.get("tools") or () if isinstance(tool, dict))
    strict = {str(tool.get("name")) for tool in given if tool.get("strict") is True}
    return [
        tool | {"function": function | {"strict": True}} if function["name"] in strict else tool
        for tool in tools
        for function in [tool["function"]]
    ]


def _instructed(messages: list[Message], instruction: str) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    text = text_of(first).removesuffix(instruction)  # a recalled conversation has it already
    return [first | {"content": f"{text.rstrip()}\n\n{instruction}".lstrip()}, *rest]


def _impossible(ask: Ask, options: Options) -> str | None:
    """Return what a request needs and cannot have, if an answer without it would be useless."""
    extras = options.model_extra or {}
    if stored := extras.keys() & {"conversation", "prompt", "background"}:
        return f"{min(stored)}: send the whole conversation"
    for tool in ask.tools:
        if not isinstance(function := tool.get("function"), dict) or not isinstance(
            function.get("name"), str
        ):
            return f"the tool {tool.get('type')!r:.40}: only functions with a name are supported"
    if ask.dialect is responses:
        given = ask.body.get("input")
        for item in given if isinstance(given, list) else ():
            if isinstance(item, dict) and item.get("type") not in _ITEMS:
                return f"a model the item {item['type']!r:.40}: only text and function calls"
        if options.n > 1:
            return "several responses at once"
    return None


class Warnings:
    """Names each option that is not followed, once. A flood of made-up ones is cut off."""

    def __init__(self, why: str) -> None:
        self._why = why
        self._seen = set[str]()

    def ignoring(self, options: Options, also: Iterable[str] = ()) -> list[str]:
        """Warn of the extras and these others, and return their names."""
        names = sorted(ascii(name)[1:-1][:40] for name in [*(options.model_extra or ()), *also])
        for name in names:
            self._once(f"The request option {name} is ignored: {self._why}.")
        wanted = options.response_format
        if wanted.layout and (fault := fault_of(wanted.layout, strict=True)):
            self._once(f"Part of a schema that is not strict is not enforced: {fault}.")
        return names[:20]

    def _once(self, warning: str) -> None:
        if warning not in self._seen and len(self._seen) < 100:
            self._seen.add(warning)
            log.warning(warning)
