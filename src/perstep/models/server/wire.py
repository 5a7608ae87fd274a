"""What servers send, as far as perstep reads it. An answer that does not fit is asked for again."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator

from perstep.core.episode import Message, canonical, text_of
from perstep.core.steps import reasoning_apart, reasoning_of
from perstep.models.usage import Usage

UNCUT: dict[str, Any] = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
"""The fields under which vLLM and SGLang sample from the plain softmax."""


class Shape(BaseModel):
    model_config = ConfigDict(extra="allow")

    @property
    def used(self) -> Usage | None:
        return None

    @property
    def is_cut(self) -> bool:
        return False

    def extra(self, key: str) -> Any:
        return (self.model_extra or {}).get(key)


class Card(Shape):
    """An entry of `/models`."""

    id: str
    owned_by: Any = None

    @property
    def max_context(self) -> int | None:
        known = self.model_dump()
        known |= meta if isinstance(meta := known.get("meta"), dict) else {}
        sizes = map(known.get, ("max_model_len", "n_ctx", "context_length", "context_window"))
        return next((size for size in sizes if isinstance(size, int) and size > 0), None)


class Listing(Shape):
    data: list[Card]


class _Loaded(Shape):
    name: str
    context_length: int | None = None


class Running(Shape):
    """Ollama's `/api/ps`."""

    models: list[_Loaded]


class Receipt(Shape):
    success: bool = True


class Candidate(Shape):
    token: str
    logprob: float | None = None  # JSON has no minus infinity


class Entry(Candidate):
    """A sampled token. Only llama.cpp gives `id`, and `prob` after sampling."""

    top_logprobs: list[Candidate] | None = None
    id: int | None = None
    prob: float | None = None


class _Logprobs(Shape):
    content: list[Entry] | None = None


class _Function(Shape):
    name: str
    arguments: Any = None


class _ToolCall(Shape):
    id: str | None = None
    type: Literal["function"] | None = None
    function: _Function


class _Message(Shape):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class Choice(Shape):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None

    @field_validator("finish_reason")
    @classmethod
    def _was_not_broken_off(cls, reason: str | None) -> str | None:
        if reason in ("abort", "error"):
            raise ValueError(f"the reply ended with {reason!r}")
        return reason

    @property
    def entries(self) -> list[Entry]:
        return (self.logprobs and self.logprobs.content) or []

    def said(self, id_prefix: str) -> Message:
        """Return the message in the record's shape.

        A provider's own keys stay, since some want their reasoning back with the next turn.
        """
        given = self.message
        message = {key: value for key, value in (given.model_extra or {}).items() if value}
        text = text_of({"content": given.content}) or given.refusal or ""
        calls = [
            {key: value for key, value in (call.model_extra or {}).items() if key != "index"}
            | {
                "id": call.id or f"{id_prefix}{number}",
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": canonical(call.function.arguments or {}),
                },
            }
            for number, call in enumerate(given.tool_calls or ())
        ]
        message = reasoning_apart(message | {"role": "assistant", "content": text})
        return message | ({"tool_calls": calls} if calls else {})


class _Usage(Shape):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    total_tokens: NonNegativeInt | None = None
    completion_tokens_details: dict[str, Any] | None = None
    cache_read_input_tokens: NonNegativeInt | None = None
    cache_creation_input_tokens: NonNegativeInt | None = None


class Billed(Shape):
    usage: _Usage | None = None

    @property
    def used(self) -> Usage | None:
        """Some providers bill for reasoning that only `total_tokens` counts."""
        usage = self.usage
        if not usage or not usage.prompt_tokens or usage.completion_tokens is None:
            return None
        rest = (usage.total_tokens or 0) - usage.prompt_tokens
        return Usage(usage.prompt_tokens, max(usage.completion_tokens, rest))


class Completion(Billed):
    choices: list[Choice] = Field(min_length=1)

    @property
    def tokens_read(self) -> int:
        """Some gateways count a prompt's cached tokens apart."""
        usage = self.usage or _Usage()
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        return (usage.prompt_tokens or 0) + cached

    @property
    def is_cut(self) -> bool:
        return self.choices[0].finish_reason == "length"

    @property
    def has_thought(self) -> bool:
        """Say whether the model thought first, be that shown or only billed."""
        usage, used = self.usage or _Usage(), self.used
        return bool(
            reasoning_of(self.choices[0].said(""))
            or (usage.completion_tokens_details or {}).get("reasoning_tokens")
            or (used and used.output_tokens > (usage.completion_tokens or 0))
        )

    @property
    def is_blank(self) -> bool:
        message = self.choices[0].said("")
        return not (message["content"].strip() or message.get("tool_calls"))

    @classmethod
    def of(cls, text: str, usage: Usage, finish_reason: str = "stop") -> "Completion":
        choice = {"index": 0, "message": {"role": "assistant", "content": text}}
        counts = {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens}
        return cls.model_validate(
            {"choices": [choice | {"finish_reason": finish_reason}], "usage": counts}
        )
