"""What a step took in time, tokens and money, and what else ran during it.

Readers keep these in a step's `meta`, under `model`, `started`, `seconds`, `usage` and `spans`.
A user's own log may have anything under those keys, so what has another shape is passed over.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from perstep.core.episode import Episode, Step


class Span(BaseModel):
    """Something other than the step's model call: a tool, a retriever, a guardrail, a subagent.

    `started` is in seconds since 1970. `call_id` names the tool call that it carried out.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    kind: str
    name: str
    started: float | None = None
    seconds: float | None = None
    error: str | None = None
    call_id: str | None = None
    input: str | None = None
    output: str | None = None

    def stored(self) -> dict[str, Any]:
        """Return the item for `meta["spans"]`."""
        return self.model_dump(exclude_none=True)


class Spent(NamedTuple):
    """A step's model call. What the log does not say is None."""

    model: str | None
    started: float | None
    seconds: float | None
    input_tokens: float | None
    output_tokens: float | None
    cost: float | None


def spent(step: Step) -> Spent:
    """Return which model took a step, when, for how long, and for how many tokens and dollars."""
    model, tokens = step.meta.get("model"), step.tokens
    return Spent(
        model if isinstance(model, str) else None,
        amount(step, "started"),
        amount(step, "seconds"),
        tokens.length("context") if tokens else amount(step, "usage", "input_tokens"),
        tokens.length("action") if tokens else amount(step, "usage", "output_tokens"),
        amount(step, "usage", "cost"),
    )


def spans_of(holder: Step | Episode) -> list[Span]:
    """Return the spans of a step, or those of an episode that ran before its first step."""
    stored, found = holder.meta.get("spans"), []
    for item in stored if isinstance(stored, list) else ():
        with suppress(ValidationError):
            found.append(Span.model_validate(item))
    return found


def models_of(episode: Episode) -> list[str]:
    """Return the models that the steps name, or else the episode's, or else its run's."""
    for holders in (episode.steps, [episode]):
        named = (holder.meta.get("model") for holder in holders)
        if models := list(dict.fromkeys(name for name in named if isinstance(name, str))):
            return models
    match episode.meta:
        case {"settings": {"model": str(model)}}:
            return [model.partition("#")[2] or model]  # a server's is `URL#model`
    return []


def amount(holder: Episode | Step, *path: str) -> float | None:
    """Return the number at a path of keys in `meta`, if it could be a count, a time or a price."""
    value: Any = holder.meta
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int | float) and 0 <= value < 2**63 else None
