"""What an optimisation found, and how it fares on the test tasks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import unified_diff
from pathlib import Path
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from perstep.core.episode import Episode
from perstep.core.settings import Guidance
from perstep.evaluate.compare import compare
from perstep.evaluate.facts import gather
from perstep.evaluate.intervals import Interval, paired
from perstep.evaluate.success import Evaluation, verdict
from perstep.optimize.study import score_of


class Gain(BaseModel):
    """A mean before and after, paired by task, with the 95% interval of the change."""

    tasks: int
    before: float
    after: float
    change: float
    interval: Interval


class Result(BaseModel):
    """The chosen guidance and its test. With no `diff` it is the original, and there is no gain."""

    format: int = 1
    out: Path
    guidance: Guidance
    diff: str
    before: Evaluation
    after: Evaluation
    success: Gain | None
    score: Gain | None
    episodes: int  # of the budget
    tried: int  # how many changes were played


def success_gain(before: Sequence[Episode], after: Sequence[Episode]) -> Gain | None:
    judged = [{e.task for e in side if verdict(e) is not None} for side in (before, after)]
    if not judged[0] & judged[1]:
        return None
    if not (found := compare(gather(before), gather(after)).shifts.get("success")):
        return None
    return Gain(
        tasks=found.tasks,
        before=found.before,
        after=found.after,
        change=found.difference,
        interval=found.difference_interval,
    )


def score_gain(
    before: Sequence[Episode], after: Sequence[Episode], source: str | None
) -> Gain | None:
    """As for success, with the range of the tasks' scores in the place of 0 to 1."""
    old, new = _means(before, source), _means(after, source)
    if not (tasks := [task for task in old if task in new]):
        return None
    was, now = table = np.array([[side[task] for task in tasks] for side in (old, new)])
    span = float(np.ptp(table)) or 1.0
    change, (low, high), *_ = paired((now - was) / span)
    return Gain(
        tasks=len(tasks),
        before=was.mean(),
        after=now.mean(),
        change=change * span,
        interval=(low * span, high * span),
    )


def diff(before: Guidance, after: Guidance, described: Mapping[str, str]) -> str:
    """Return a unified diff of the prompt, each tool's description, and the lessons."""

    def parts(guidance: Guidance) -> Iterator[tuple[str, str]]:
        yield "prompt", guidance.instructions
        for name in after.tools:
            yield f"tool {name}", guidance.tools.get(name, described.get(name, ""))
        yield "lessons", "\n".join(f"{one.state!r:.80}: {one.text}" for one in guidance.lessons)

    return "\n".join(
        line
        for (name, old), (_, new) in zip(parts(before), parts(after), strict=True)
        for line in unified_diff(old.splitlines(), new.splitlines(), name, name, lineterm="")
    )


def _means(episodes: Sequence[Episode], source: str | None) -> dict[str | None, float]:
    scores = defaultdict[str | None, list[float]](list)
    for episode in episodes:
        if (score := score_of(episode, source)) is not None:
            scores[episode.task].append(score)
    return {task: fmean(own) for task, own in scores.items()}
