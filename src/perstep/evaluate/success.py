"""The share of episodes that succeed, and how sure it is."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np
from pydantic import BaseModel

from perstep.episode import Episode

_Z = NormalDist().inv_cdf(0.975)


class Evaluation(BaseModel):
    """Success with its 95% interval, and the mean return, over the episodes with a verdict."""

    success: float | None
    interval: tuple[float, float]
    episodes: int
    score: float | None = None
    failed: int = 0
    unscored: int = 0

    def __str__(self) -> str:
        interval = " to ".join(f"{end:.0%}" for end in self.interval)
        rate = "unknown" if self.success is None else f"{self.success:.0%} ({interval})"
        left_out = {"failed": self.failed, "unscored": self.unscored}
        return ", ".join([rate, *(f"{n} {why} left out" for why, n in left_out.items() if n)])


def evaluate(episodes: Sequence[Episode]) -> Evaluation:
    """Measure success. Failed episodes are counted, and are neither wins nor losses."""
    by_task: dict[object, list[bool]] = {}
    for index, episode in enumerate(episodes):
        if episode.status != "failed" and episode.success is not None:
            task = index if episode.task is None else episode.task
            by_task.setdefault(task, []).append(episode.success)
    verdicts = [verdict for task in by_task.values() for verdict in task]
    scores = [episode.score for episode in episodes if episode.score is not None]
    failed = sum(episode.status == "failed" for episode in episodes)
    return Evaluation(
        success=fmean(verdicts) if verdicts else None,
        interval=wilson(fmean(verdicts), effective_size([*by_task.values()]))
        if verdicts
        else (0, 1),
        episodes=len(verdicts),
        score=fmean(scores) if scores else None,
        failed=failed,
        unscored=len(episodes) - len(verdicts) - failed,
    )


def wilson(p: float, n: float) -> tuple[float, float]:
    """Wilson's interval: (p + z²/2n ± z sqrt(p(1 - p)/n + z²/4n²)) / (1 + z²/n)."""
    shrink = _Z**2 / n
    half = math.sqrt(shrink * p * (1 - p) + shrink**2 / 4)
    low, high = ((p + shrink / 2 + side) / (1 + shrink) for side in (-half, half))
    return max(0.0, min(low, p)), min(1.0, max(high, p))


def effective_size(tasks: Sequence[Sequence[bool]]) -> float:
    """Return how many independent trials these are worth: p(1 - p) / Var(p), clustered by task.

    Var(p) = k/(k - 1) Σ (wins - p trials)² / n² over k tasks. The result is kept within [k, n].
    """
    wins, trials = np.array([[sum(task), len(task)] for task in tasks], dtype=float).T
    k, n = len(tasks), trials.sum()
    p = wins.sum() / n
    if k == 1 or p in (0, 1):
        return k
    variance = k / (k - 1) * np.square(wins - p * trials).sum() / n**2
    return float(np.clip(p * (1 - p) / max(variance, 1e-300), k, n))
