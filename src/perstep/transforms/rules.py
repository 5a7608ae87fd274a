"""The small functions that the general transforms take, and their spelling in a recipe."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from perstep.core.decision import Decision
from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError, log
from perstep.core.loading import load, name_of, naming_errors, part_name
from perstep.core.steps import signal

Rule: TypeAlias = Annotated[
    str | Callable[..., Any], BeforeValidator(lambda rule: name_of(part_name(rule)))
]
"""A function, `file.py:name`, or the name of a signal, `return` or `success`."""


def function_of(rule: Rule) -> Callable[..., Any]:
    """Return a rule as a function. One that is a signal gives None where that is missing."""
    if callable(rule):
        return rule
    return naming_errors(rule)(load(rule, "rule")) if ":" in rule else partial(_read, rule)


def warn_if_absent(rule: Rule | None, episodes: Sequence[Episode], of_steps: bool = False) -> None:
    """Warn of a signal that no episode, or no step, has, since its name may be misspelt."""
    subjects: Sequence[Episode | Step] = episodes
    if of_steps:
        subjects = [step for episode in episodes for step in episode.steps]
    is_signal = isinstance(rule, str) and ":" not in rule and rule not in ("return", "success")
    if is_signal and subjects and all(signal(subject, str(rule)) is None for subject in subjects):
        what = "step" if of_steps else "episode"
        log.warning("No %s of a batch has the signal %r, which a transform reads.", what, rule)


def holds(value: Any) -> bool:
    """Say whether a rule's answer is a yes: true, or a number above 0."""
    return value > 0 if isinstance(value, int | float) else bool(value)


def _read(name: str, subject: Any) -> float | None:
    if isinstance(subject, Episode) and name in ("return", "success"):
        return subject.score if name == "return" else subject.success
    if not isinstance(subject, Episode | Step) or name in ("return", "success"):
        kind = {Step: "a step", Decision: "a decision"}.get(type(subject), "a group")
        raise InputError(f"{name!r} cannot be read from {kind}: name a function, as file.py:name")
    return signal(subject, name)
