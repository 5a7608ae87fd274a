"""Two logs, task by task."""

import numpy as np
from pydantic import BaseModel

from perstep.errors import InputError
from perstep.evaluate.facts import Facts
from perstep.evaluate.intervals import Interval, paired


class Change(BaseModel):
    """A task's successes and trials in each log."""

    task: str
    before: tuple[int, int]
    after: tuple[int, int]
    change: float


class Comparison(BaseModel):
    """The change in success over the tasks that are scored in both logs, each weighing the same."""

    tasks: int
    success_before: float
    success_after: float
    difference: float
    difference_interval: Interval
    p: float
    detectable: float | None
    tolerance: float
    regression: bool
    regressed: list[Change]
    improved: list[Change]
    only_before: list[str]
    only_after: list[str]
    without_task: int


def compare(before: Facts, after: Facts, tolerance: float = 0.0) -> Comparison:
    """Pair the logs by task. A regression is an interval that lies wholly below -`tolerance`."""
    old, new = _tallies(before), _tallies(after)
    if not (tasks := [task for task in old if task in new]):
        examples = [repr(next(iter(side))) if side else "none" for side in (old, new)]
        raise InputError(
            "the logs have no scored task in common, so they cannot be paired: the first has "
            f"{examples[0]:.60} and the second {examples[1]:.60}. If a log keeps its task or "
            "outcome under another key, say where with fields.task or fields.outcome"
        )
    was, now = (np.array([side[t][0] / side[t][1] for t in tasks]) for side in (old, new))
    difference = paired(now - was)
    changes = [
        Change(task=task, before=old[task], after=new[task], change=change)
        for task, change in zip(tasks, (now - was).tolist(), strict=True)
        if change
    ]
    changes.sort(key=lambda entry: -abs(entry.change))
    return Comparison(
        tasks=len(tasks),
        success_before=was.mean(),
        success_after=now.mean(),
        difference=difference.value,
        difference_interval=difference.interval,
        p=difference.p,
        detectable=difference.detectable,
        tolerance=tolerance,
        regression=difference.interval[1] < -tolerance,
        regressed=[entry for entry in changes if entry.change < 0],
        improved=[entry for entry in changes if entry.change > 0],
        only_before=[task for task in old if task not in new],
        only_after=[task for task in new if task not in old],
        without_task=sum(isinstance(task, int) for log in (before, after) for task in log.tasks),
    )


def _tallies(facts: Facts) -> dict[str, tuple[int, int]]:
    """Return the successes and trials of each task that has a name and a scored trial."""
    trials, wins = (column.tolist() for column in facts.tally())
    named = ((task, i) for task, i in facts.tasks.items() if isinstance(task, str))
    return {task: (wins[i], trials[i]) for task, i in named if trials[i]}
