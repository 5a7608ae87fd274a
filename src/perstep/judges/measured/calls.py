"""Step rewards from matching an episode's tool calls to those of its reference."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from perstep.core.arrays import Floats
from perstep.core.episode import Episode, Feedback, canonical
from perstep.core.errors import InputError
from perstep.core.steps import Call, calls
from perstep.judges.finding import Found
from perstep.judges.gaps import unscored

Matching: TypeAlias = Literal["optimal", "greedy", "sinkhorn"]

REGULARISER = 0.1


class Expected(NamedTuple):
    """A reference call, and the only arguments that matter, if it names any."""

    call: Call
    compared: list[str] | None


def call_match(episodes: list[Episode], *, matching: Matching = "optimal") -> Iterator[Found]:
    """Give each step, from 0 to 1, what its calls earn when each is paired with a reference call.

    MatchTIR. The authors' assignment is matching="greedy".
    """
    lacking = []
    for episode in episodes:
        if _listed(episode.reference) is None:
            lacking += episode.steps
            continue
        for step, reward in zip(episode.steps, match_rewards(episode, matching), strict=True):
            yield step, Feedback(source="call_match", score=reward)
    yield from unscored(lacking, "call_match", "their episodes have no reference calls")


def match_rewards(episode: Episode, matching: Matching) -> list[float]:
    """Give each step the mean that its calls earn, and an answering last step its word F1."""
    made = [(t, call) for t, step in enumerate(episode.steps) for call in calls(step)]
    expected = _expected(episode)
    table = np.array([[similarity(call, wanted) for wanted in expected] for _, call in made])
    earned = earnings(table, matching) if table.size else np.zeros(len(made))
    turns, length = np.array([t for t, _ in made], dtype=np.intp), len(episode.steps)
    counts = np.bincount(turns, minlength=length)
    rewards: list[float] = (np.bincount(turns, earned, length) / np.maximum(counts, 1)).tolist()
    answer = episode.reference.get("answer") if isinstance(episode.reference, dict) else None
    if answer is not None and length and not counts[-1] and episode.status != "open":
        rewards[-1] = _f1(episode.steps[-1].text, canonical(answer))
    return rewards


def similarity(call: Call, expected: Expected) -> float:
    """Return (1 + the Jaccard overlap of argument names + equal values) / (2 + expected ones)."""
    if call.name.lower() != expected.call.name.lower():
        return 0.0
    given, wanted = (_arguments(c, expected.compared) for c in (call, expected.call))
    both, either = given.keys() & wanted.keys(), given.keys() | wanted.keys()
    overlap = len(both) / len(either) if either else 1.0
    return (1 + overlap + sum(given[key] == wanted[key] for key in both)) / (2 + len(wanted))


def earnings(table: Floats, matching: Matching) -> Floats:
    """Return what each call earns, given its similarity to each expected one."""
    plan = {"optimal": _optimal, "greedy": _greedy, "sinkhorn": _sinkhorn}[matching](table)
    earned: Floats = (plan * table).sum(axis=1)
    return earned


def _optimal(table: Floats) -> Floats:
    """Of equally good assignments, take the one with the earliest calls: a repeat earns nothing."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    plan, lateness = np.zeros(table.shape), 1e-9 * np.linspace(0, 1, len(table))[:, None]
    plan[linear_sum_assignment(table - lateness, maximize=True)] = 1
    return plan


def _greedy(table: Floats) -> Floats:
    plan, left = np.zeros(table.shape), table.copy()
    while left.max() > 0:
        call, expected = np.unravel_index(left.argmax(), left.shape)
        plan[call, expected] = 1
        left[call], left[:, expected] = 0, 0
    return plan


def _sinkhorn(table: Floats) -> Floats:
    """Return the entropic transport plan with uniform marginals."""
    plan: Floats = np.exp(table / REGULARISER)
    rows, columns = table.shape
    for _ in range(1000):
        plan /= columns * plan.sum(axis=0)
        mass = rows * plan.sum(axis=1, keepdims=True)
        plan /= mass
        if np.abs(mass - 1).max() < 1e-9:
            break
    return plan


def _listed(reference: Any) -> list[Any] | None:
    """Return the reference's `actions`, or itself if it is a list of calls."""
    if isinstance(reference, dict):
        return actions if isinstance(actions := reference.get("actions"), list) else None
    is_calls = isinstance(reference, list) and all(isinstance(item, dict) for item in reference)
    return reference if is_calls else None


def _expected(episode: Episode) -> list[Expected]:
    listed = _listed(episode.reference) or []
    functions = [item.get("function", item) if isinstance(item, dict) else item for item in listed]
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        where = f"episode {episode.id or episode.task or 'without an id'!r}"
        raise InputError(f"{where}: each reference action must be a {{'name', 'arguments'}}")
    return [
        Expected(call, item.get("compare_args"))
        for call, item in zip(calls({"tool_calls": listed}), listed, strict=True)
        if item.get("requestor") != "user"
    ]


def _arguments(call: Call, compared: list[str] | None) -> dict[str, Any]:
    named = call.arguments if isinstance(call.arguments, dict) else {"": call.arguments}
    return {key: value for key, value in named.items() if compared is None or key in compared}


def _f1(said: str, answer: str) -> float:
    ours, theirs = (set(re.findall(r"\w+", text.lower())) for text in (said, answer))
    return 2 * len(ours & theirs) / max(len(ours) + len(theirs), 1)
