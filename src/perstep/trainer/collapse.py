"""Noticing that training has made a policy clearly worse than it was."""

from collections.abc import Iterable

import numpy as np

from perstep.core.episode import Episode
from perstep.evaluate.intervals import paired_returns


def has_collapsed(best: Iterable[Episode], latest: Iterable[Episode], by_return: bool) -> bool:
    """Say whether the paired 95% interval of the change, on the same held-out tasks, is below 0."""
    before, after = (_by_task(episodes, by_return) for episodes in (best, latest))
    if len(tasks := sorted(before.keys() & after.keys())) < 2:
        return False
    old, new = (np.array([np.mean(results[t]) for t in tasks]) for results in (before, after))
    return paired_returns(old, new).interval[1] < 0


def _by_task(episodes: Iterable[Episode], by_return: bool) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {}
    for episode in episodes:
        if episode.score is not None:
            result = episode.score if by_return else float(bool(episode.success))
            results.setdefault(str(episode.task), []).append(result)
    return results
