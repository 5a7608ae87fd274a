"""Pairs of whole episodes, by a judge's grades."""

from collections.abc import Iterator, Sequence

from perstep.core.episode import Episode
from perstep.core.groups import groups
from perstep.core.steps import signal
from perstep.teach.pairing import Taught, contrast, leads, taught
from perstep.transforms.lessons import excerpt, imitated, played


def graded_pairs(episodes: list[Episode], *, graded_by: str = "rubric") -> Taught:
    """Prefer each task's best episode to its worst, and imitate all that are graded above 0."""
    pairs = [
        side for both in extremes(episodes, graded_by) for side in contrast(*both, "graded", 0)
    ]
    good = (e for e in played(episodes) if (signal(e, graded_by) or 0) > 0)
    return taught(episodes, pairs + [imitated(excerpt(episode, "graded")) for episode in good])


def extremes(episodes: Sequence[Episode], judge: str) -> Iterator[tuple[Episode, Episode]]:
    """Yield the episodes of each group that a judge scores highest and lowest, if those differ."""
    for group in groups(e for e in played(episodes) if signal(e, judge) is not None):
        ranked = sorted(group, key=lambda episode: signal(episode, judge) or 0.0)
        if leads(signal(ranked[-1], judge), signal(ranked[0], judge)):
            yield ranked[-1], ranked[0]
