"""Episodes by task and by group."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from perstep.core.episode import Episode, canonical


def groups(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """Return the episodes by group, in order. One with no group is alone."""
    found: dict[str | int, list[Episode]] = {}
    for index, episode in enumerate(episodes):
        found.setdefault(index if episode.group is None else episode.group, []).append(episode)
    return list(found.values())


def spread(group: Sequence[Episode]) -> float:
    """Return the sd of a group's returns, with n - 1. It is 0 where they differ by rounding."""
    scores = [episode.score for episode in group if episode.score is not None]
    is_flat = len(scores) < 2 or math.isclose(min(scores), max(scores), rel_tol=1e-12)
    return 0.0 if is_flat else stdev(scores)


def is_informative(group: Sequence[Episode]) -> bool:
    """Say whether a group's returns differ. A lone episode passes, as in DAPO."""
    return len(group) == 1 or spread(group) > 0


def task_name(episode: Episode) -> str:
    """Return an episode's task, or else its group, or else how it opens."""
    first = [step.context or step.action for step in episode.steps[:1]]
    names = (episode.task, episode.group, episode.messages or first)
    return canonical(next(name for name in names if name is not None))


def was_played(episode: Episode) -> bool:
    """Say whether an episode has steps, and did not break."""
    return bool(episode.steps) and episode.status != "failed"


def played(episodes: Iterable[Episode]) -> list[Episode]:
    """Return the episodes that have steps, and did not break."""
    return list(filter(was_played, episodes))


def mean_return(episodes: Sequence[Episode]) -> float | None:
    """Return the mean of the returns that are known, or None if none is."""
    scores = [episode.score for episode in episodes if episode.score is not None]
    return fmean(scores) if scores else None
