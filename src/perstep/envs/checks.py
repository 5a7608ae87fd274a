"""What a check returns, and the built-in checks of a reply against a task's answer."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from statistics import fmean
from typing import Annotated, Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from perstep.core.episode import Message
from perstep.core.errors import InputError, explain
from perstep.core.protocols import Part
from perstep.envs import answers, hooks, leaks, replies

BUILTIN = {"exact": f"{__name__}:exact", "math": f"{__name__}:math"}

_LABEL = re.compile(r"\banswer\**(?: is\b:?|:)", re.IGNORECASE)


Met: TypeAlias = Annotated[dict[str, bool], Field(min_length=1)]
"""Whether each criterion was met, by its name."""


class Mark(BaseModel):
    """What a check made of the work: a score, where 1 is a success, and perhaps why.

    With `criteria`, the score is by default the share that was met, and the text names the others.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    score: float
    text: str | None = None
    answer: Any = None
    criteria: Met | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_criteria(cls, given: Any) -> Any:
        if not isinstance(criteria := given.get("criteria"), Mapping) or not criteria:
            return given
        unmet = "; ".join(str(name) for name, met in criteria.items() if not met)
        share = fmean(map(bool, criteria.values()))
        return {"score": share, "text": f"Not met: {unmet}" if unmet else None, **given}

    @classmethod
    def of(cls, result: Any) -> Self:
        """Read a number or a truth value, a pair with a text, or a dict."""
        keys = result if isinstance(result, Mapping) else {"score": result}
        if isinstance(result, tuple) and len(result) == 2:
            keys = {"score": result[0], "text": result[1]}
        try:
            return cls.model_validate(keys)
        except ValidationError as error:
            raise InputError(
                f"a check must return a score, or a score and a text: {explain(error)}"
            ) from error


def find(check: str | Part) -> Part:
    return hooks.loaded(check, "check", BUILTIN)


def bound(
    check: Part, row: Any, transcript: Sequence[Message], **offered: Any
) -> Callable[[], Any]:
    """Give a check what it names: what is offered, the `transcript`, the `task` or its columns."""
    is_a_column = isinstance(row, dict) and "transcript" in row
    if "transcript" in inspect.signature(check).parameters and not is_a_column:
        offered["transcript"] = deepcopy(list(transcript))
    return hooks.by_name(check, row, **offered)


def require(check: Part) -> None:
    """Say now, before any episode, if a built-in check lacks its library."""
    if check is math:
        answers.checker()


def exact(reply: str, answer: str | float) -> dict[str, Any]:
    """Compare the reply, or the answer that it marks, as text. A number is compared by value."""
    said = replies.words(reply)
    *before, last = _LABEL.split(said)
    given = last.strip("* \n").partition("\n")[0] if before else answers.marked_answer(said) or said
    gold = answers.marked_answer(str(answer)) or str(answer)
    if (number := leaks.number(gold)) is not None:
        final = answers.final_answer(said) or ""
        return {"score": leaks.number(final) == number, "answer": final}
    return {"score": _plain(gold) in (_plain(given), _plain(said)), "answer": _plain(given)}


def math(reply: str, answer: str | float) -> dict[str, Any]:
    """Compare the reply's final answer as a formula."""
    is_right = answers.same_answer(reply, str(answer))
    return {"score": is_right, "answer": answers.final_answer(reply)}


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip("*`\"'.!() ")
