"""How a scan's answers agree with people's ratings of the same episodes."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from pydantic import BaseModel

from perstep.audit.labels import estimate
from perstep.core.episode import Episode
from perstep.core.steps import rating
from perstep.evaluate.labels import kappa
from perstep.evaluate.success import task_of


class ScanAgreement(BaseModel):
    """A scan's answers on the episodes that have a rating. A yes stands for the rating `yes_is`.

    `precision` is the share of the yeses that have that rating, and `recall` the share of the
    episodes with it that got a yes. Of the `cited` steps with a rating, `cited_alike` have it too.
    """

    name: str
    question: str
    yes_is: str
    episodes: int
    yes: int
    rated_alike: int
    both: int
    precision: float | None
    recall: float | None
    kappa: float | None
    kappa_interval: tuple[float, float] | None
    cited: int
    cited_alike: int


def scans_in(episodes: Sequence[Episode]) -> list[str]:
    """Return the names of the scans whose answers a log holds."""
    names = (f.source for episode in episodes for f in episode.feedback if "question" in f.meta)
    return list(dict.fromkeys(names))


def agreement(
    episodes: Sequence[Episode], name: str, labels: Sequence[str]
) -> ScanAgreement | None:
    """Compare a scan with the ratings, if any episode has both. A yes is bad, unless it says so."""
    rows = [
        (episode, entry.meta, is_good)
        for episode in episodes
        for entry in episode.feedback
        if entry.source == name and "answer" in entry.meta
        if (is_good := _is_good(episode, labels)) is not None
    ]
    if not rows:
        return None
    about = rows[0][1]
    means_good = about.get("yes_is") == "good"
    said = np.array([meta["answer"] == "yes" for _, meta, _ in rows])
    alike = np.array([is_good == means_good for *_, is_good in rows])
    names = [task_of(e, place) for place, (e, *_) in enumerate(rows)]
    tasks, task_index = np.unique(names, return_inverse=True)
    value, ends = estimate(partial(kappa, said, alike), task_index, len(tasks))
    steps = (step for episode, *_ in rows for step in episode.steps)
    cited = (step for step in steps if any(entry.source == name for entry in step.feedback))
    ratings = [score for step in cited if (score := rating(step, labels))]
    both = int((said & alike).sum())
    return ScanAgreement(
        name=name,
        question=about["question"],
        yes_is="good" if means_good else "bad",
        episodes=len(rows),
        yes=said.sum(),
        rated_alike=alike.sum(),
        both=both,
        precision=both / said.sum() if said.any() else None,
        recall=both / alike.sum() if alike.any() else None,
        kappa=value,
        kappa_interval=ends,
        cited=len(ratings),
        cited_alike=sum((score > 0) == means_good for score in ratings),
    )


def _is_good(episode: Episode, labels: Sequence[str]) -> bool | None:
    """Go by the rating of the whole. Without one, any bad step or else all the steps decide."""
    if whole := rating(episode, labels):
        return whole > 0
    scores = [rating(step, labels) for step in episode.own_steps]
    if any((score or 0) < 0 for score in scores):
        return False
    return True if scores and None not in scores else None
