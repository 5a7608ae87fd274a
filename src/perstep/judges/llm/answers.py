"""Reading verdicts out of a reply, and voting among them."""

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from perstep.core.episode import Episode, Feedback, valid_text
from perstep.core.steps import strip_reasoning
from perstep.judges.finding import Found

_OPENING = re.compile(r'\{\s*"')
_STRAY_BACKSLASH = re.compile(r'(\\["\\/nt]|\\u[0-9a-fA-F]{4})|\\')  # as in LaTeX

Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Prose = Annotated[str, BeforeValidator(lambda value: valid_text(str(value or "")).strip())]
Number = Annotated[int, BeforeValidator(lambda value: "" if isinstance(value, bool) else value)]

A = TypeVar("A", bound=BaseModel)
T = TypeVar("T")


_WRAPPED = re.compile(r"(?s)(<current>|```\w*\n)((?:(?!\n```.).)*)(?:</current>|\n```)")
_ECHO = re.compile(r"</?current>|<episode>|<(task|action|result|feedback) (step|by)=")


def parse(reply: str, shape: type[A]) -> list[A]:
    """Return the JSON objects of this shape in a reply, in order, whatever stands around them.

    A reply that was cut short still gives those that it finished. Thinking is passed over.
    """
    text = _STRAY_BACKSLASH.sub(lambda found: found[1] or r"\\", strip_reasoning(reply))
    found = []
    for value in _objects(text):
        with suppress(ValidationError):
            found.append(shape.model_validate(value))
    return found


def enclosed(reply: str, tag: str) -> str | None:
    """Return what stands between the last `<tag>` and `</tag>` that follow a reply's thinking."""
    found = re.match(f".*<{tag}>(.*?)</{tag}>", strip_reasoning(reply), re.DOTALL)
    return found[1] if found else None


def elect(ballots: Sequence[T], choice: Callable[[T], Hashable]) -> T | None:
    """Return the first ballot for the commonest choice, or None if there is a tie or no ballot."""
    ranked = Counter(map(choice, ballots)).most_common(2)
    if not ranked or (len(ranked) == 2 and ranked[0][1] == ranked[1][1]):
        return None
    return next(ballot for ballot in ballots if choice(ballot) == ranked[0][0])


def verdict(score: float | None, text: str | None = None, **meta: Any) -> Feedback:
    """Return feedback with this score, text and `meta`. Its source is filled in later."""
    return Feedback(source="", score=score, text=text or None, meta=meta)


def undecided(*, tie: bool = False, **meta: Any) -> Feedback:
    """Return feedback with no score: the votes were tied, or else the verdict was lost."""
    return Feedback(source="", meta=meta | {"tie" if tie else "missing": True})


def unjudged(episode: Episode) -> list[Found]:
    """Mark an episode and each of its steps as missing, since silence would mean no objection."""
    return [(episode, undecided()), *((step, undecided()) for step in episode.own_steps)]


def _objects(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(strict=False)
    for opening in _OPENING.finditer(text):
        with suppress(ValueError, RecursionError):
            yield decoder.raw_decode(text, opening.start())[0]


def answer_in(reply: str) -> str:
    """Return a reply without any wrapping, or "" if it only goes on with the evidence."""
    said = wrapped[2] if (wrapped := _WRAPPED.fullmatch(reply.strip())) else reply
    return "" if _ECHO.search(said) else said.strip()
