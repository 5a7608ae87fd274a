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

from perstep.core.episode import Message, text_of
from perstep.core.errors import explain, log
from perstep.formats.records import Object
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
    "logprobs": False,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
    "background": False,
    "truncation": "disabled",
}
_ITEMS = (None, "message", "function_call", "function_call_output", "reasoning")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _rounded(temperature: float) -> float:
    """Next to zero it would overflow the logits, and with that fail everyone in the batch."""
    return temperature if temperature >= 1e-5 else 0.0


def _named(choice: Any) -> Any:
    return choice.get("function", choice) if isinstance(choice, dict) else choice


class _Function(BaseModel):
    name: str


class _Format(BaseModel):
    """The form of a reply. The chat API nests the schema one level deeper than the other."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    layout: Any = Field(
        None, validation_alias=AliasChoices("schema", AliasPath("json_schema", "schema"))
    )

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
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | _Function, BeforeValidator(_named)
    ] = "auto"
    stream_options: Object = {}
    previous_response_id: str | None = None
    response_format: _Format = _Format()

    @classmethod
    def of(cls, ask: Ask) -> Self:
        body = dict(ask.body)
        if isinstance(text := body.get("text"), dict):  # as the Responses API has them
            body |= {"text": None, "response_format": text.get("format")}
            body["verbosity"] = text.get("verbosity")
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

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def function(self) -> str | None:
        """The name of the tool that must be called."""
        return self.tool_choice.name if isinstance(self.tool_choice, _Function) else None

    def shape(self, ask: Ask) -> None:
        """Leave a request the tools that the model is shown, and ask in words for any JSON."""
        chosen = [tool for tool in ask.tools if self.function in (None, tool["function"]["name"])]
        if self.forces_call and not chosen:
            raise RequestError("tool_choice asks for a tool that is not among the tools")
        ask.tools = [] if self.tool_choice == "none" else chosen
        if self.response_format.type != "text":
            ask.messages = _instructed(ask.messages, self.response_format.instruction)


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
        if not isinstance(function := tool.get("function"), dict) or "name" not in function:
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
        if options.response_format.type != "text":
            self._once("Structured output is asked for in the system prompt, and is not enforced.")
        return names[:20]

    def _once(self, warning: str) -> None:
        if warning not in self._seen and len(self._seen) < 100:
            self._seen.add(warning)
            log.warning(warning)
