"""Two logs, task by task."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from perstep.core.errors import InputError
from perstep.evaluate.change import FEW_TASKS, Shift, Trials, shift
from perstep.evaluate.facts import Facts
from perstep.evaluate.intervals import LEVEL, Floats, Interval
from perstep.evaluate.pairing import pair_tasks

Measure: TypeAlias = Literal["success", "return"]


class Change(BaseModel):
    """A task's successes, or its total return, and its trials in each log."""

    task: str
    before: tuple[int | float, int]
    after: tuple[int | float, int]
    change: float


class Comparison(BaseModel):
    """The change over the tasks that are scored in both logs, which weigh the same.

    `shifts` has each measure that is compared, and the figures beside it are those of `measure`.
    """

    measure: Measure
    tasks: int = 0
    success_before: float | None = None
    success_after: float | None = None
    return_before: float | None = None
    return_after: float | None = None
    difference: float | None = None
    difference_interval: Interval | None = None
    p: float | None = None
    detectable: float | None = None
    tolerance: float
    shifts: dict[Measure, Shift]
    too_few_tasks: bool
    regression: bool
    regressed: list[Change]
    improved: list[Change]
    crashed: list[str]
    missing: list[str]
    only_before: list[str]
    only_after: list[str]
    without_task: int
    requests: dict[str, str]


class _Paired(NamedTuple):
    """Tasks, by their names in the second log, and their trials in each."""

    names: list[str]
    old: Trials
    new: Trials

    def where(self, chosen: ArrayLike) -> "_Paired":
        places = np.flatnonzero(chosen)
        return _Paired([self.names[i] for i in places], self.old.at(places), self.new.at(places))


def compare(
    before: Facts, after: Facts, tolerance: float = 0.0, return_tolerance: float | None = None
) -> Comparison:
    """Compare success where both logs define it, and the return where that says more.

    A regression is a fall in either, or a task that was scored and now crashes or is missing.
    """
    by_return = before.by_return or after.by_return
    if tolerance >= 1 and not by_return:
        raise InputError(
            "setting tolerance is a share of success, below 1: 0.02 is two points. "
            "For the return, set return_tolerance"
        )
    pairs = pair_tasks(before, after)

    def paired(old: Floats, new: Floats) -> _Paired:
        was = before.trials(old).at(np.array([before.tasks[t] for t in pairs], np.intp))
        now = after.trials(new).at(np.array([after.tasks[t] for t in pairs.values()], np.intp))
        return _Paired(list(pairs.values()), was, now)

    lead: Measure = "return" if by_return else "success"
    scored = paired(before[lead], after[lead])
    if not scored.old.size.any():
        raise _nothing_in_common(before, after, lead)
    measured = {lead: scored}
    if not by_return and (before.is_graded or after.is_graded):
        measured["return"] = paired(before["return"], after["return"])
    measured = {name: one.where(one.old.size * one.new.size) for name, one in measured.items()}
    measured = {name: one for name, one in measured.items() if one.names}
    moved = [name for name, one in measured.items() if one.old.changes_to(one.new).any()]
    measure = moved[0] if moved else lead
    level = 1 - (1 - LEVEL) / max(1, len(moved))  # two tests share the false alarms
    allowed = {"success": tolerance, "return": tolerance}
    if return_tolerance is not None:
        allowed["return"] = return_tolerance
    shifts = {
        name: shift(one.old, one.new, allowed[name], name == "success", level)
        for name, one in measured.items()
    }
    figures = {
        f"{name}_{side}": getattr(one, side)
        for name, one in shifts.items()
        for side in ("before", "after")
    }
    if shifts:
        shown = {"tasks", "difference", "difference_interval", "p", "detectable"}
        figures |= shifts[measure].model_dump(include=shown)
    changes = sorted(_changes(measured[measure]), key=lambda c: -abs(c.change)) if shifts else []
    ended = paired(*((~np.isnan(log[lead])).astype(float) for log in (before, after)))
    crashed = _crashed(ended.where(ended.old.total))
    was_scored, is_scored = _scored(before, lead), _scored(after, lead)
    missing = [task for task in was_scored if task not in pairs]
    both = set(measured[lead].names if shifts else ())
    return Comparison(
        measure=measure,
        **figures,
        tolerance=allowed[measure],
        shifts=shifts,
        too_few_tasks=len(both) < FEW_TASKS or any(one.collapsed for one in shifts.values()),
        regression=bool(crashed or missing) or any(one.fell for one in shifts.values()),
        regressed=[entry for entry in changes if entry.change < 0],
        improved=[entry for entry in changes if entry.change > 0],
        crashed=crashed,
        missing=missing,
        only_before=[task for task in was_scored if pairs.get(task) not in both],
        only_after=[task for task in is_scored if task not in both],
        without_task=sum(isinstance(task, int) for log in (before, after) for task in log.tasks),
        requests={c.task: after.requests[c.task] for c in changes if c.task in after.requests},
    )


def _changes(tasks: _Paired) -> Iterator[Change]:
    def tally(side: Trials, place: int) -> tuple[float, int]:
        total = float(side.total[place])
        return int(total) if total.is_integer() else total, int(side.size[place])

    changes = tasks.old.changes_to(tasks.new)
    for place in np.flatnonzero(changes).tolist():
        before, after = tally(tasks.old, place), tally(tasks.new, place)
        yield Change(task=tasks.names[place], before=before, after=after, change=changes[place])


def _crashed(ended: _Paired) -> list[str]:
    """Return the tasks that no longer have a scored trial, given 1 for each such trial and else 0.

    So too those that lose more of their trials, unless the first log lost about as many.
    """
    is_worse = ended.old.least.all() or shift(ended.old, ended.new, 0, is_rate=True).fell
    return ended.where(ended.new.mean < ended.old.mean if is_worse else ended.new.total == 0).names


def _scored(facts: Facts, measure: Measure) -> list[str]:
    counts = facts.trials(facts[measure]).size
    return [task for task, i in facts.tasks.items() if isinstance(task, str) and counts[i]]


def _nothing_in_common(before: Facts, after: Facts, measure: Measure) -> InputError:
    first, second = (next(map(repr, _scored(log, measure)), "none") for log in (before, after))
    return InputError(
        "the logs have no scored task in common, so they cannot be paired: the first has "
        f"{first:.60} and the second {second:.60}. If a log keeps its task or "
        "outcome under another key, say where with fields.task or fields.outcome"
    )
