"""What a request asks of the sampling. Each option is followed, refused or warned of."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from perstep.episode import Tool
from perstep.errors import explain, log
from perstep.formats.records import Object
from perstep.serve import responses
from perstep.serve.ask import Ask, RefusedError

MOST_CHOICES = 64

_READ = {"messages", "input", "instructions", "tools", "functions", "stream"}
_OF_NO_EFFECT = {  # on the reply
    *"model user metadata store service_tier safety_identifier include".split(),
    *"prompt_cache_key prompt_cache_retention prompt_cache_options".split(),
}
_NEUTRAL = {
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
    "background": False,
    "truncation": "disabled",
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
}
_SHOWN = {"text": "text.verbosity"}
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


class Options(BaseModel):
    """The options that perstep can follow. Any others are its extras."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0, le=100), AfterValidator(_rounded)] | None = None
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

    @classmethod
    def of(cls, ask: Ask) -> Self:
        given = {
            key: value
            for key, value in ask.body.items()
            if key not in _READ | _OF_NO_EFFECT and value not in (None, [], {}, _NEUTRAL.get(key))
        }
        try:
            options = cls.model_validate(given)
        except ValidationError as error:
            raise RefusedError(explain(error)) from error
        if wanted := _impossible(ask, options):
            raise RefusedError(f"perstep cannot give {wanted}", code="unsupported_parameter")
        return options

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def function(self) -> str | None:
        """The name of the tool that must be called."""
        return self.tool_choice.name if isinstance(self.tool_choice, _Function) else None

    def offered(self, tools: list[Tool]) -> list[Tool]:
        """Return the tools that the model is shown."""
        chosen = [tool for tool in tools if self.function in (None, tool["function"]["name"])]
        if self.forces_call and not chosen:
            raise RefusedError("tool_choice asks for a tool that is not among the tools")
        return [] if self.tool_choice == "none" else chosen


def _impossible(ask: Ask, options: Options) -> str | None:
    """Return what a request needs and cannot have, if an answer without it would be useless."""
    extras = options.model_extra or {}
    text = extras.get("text")
    shape = text.get("format") if isinstance(text, dict) else extras.get("response_format")
    if shape not in (None, {"type": "text"}):
        return "structured output: ask for JSON in the prompt, or use a tool"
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
            if name not in self._seen and len(self._seen) < 100:
                self._seen.add(name)
                log.warning(f"The request option {_SHOWN.get(name, name)} is ignored: {self._why}.")
        return names[:20]
