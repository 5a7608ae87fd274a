"""The share of episodes that succeed, and how sure it is."""

from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from perstep.episode import Episode
from perstep.evaluate.intervals import rate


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
    scored = [episode for episode in episodes if verdict(episode) is not None]
    numbers: dict[object, int] = {}
    tasks = [numbers.setdefault(task_of(e, i), len(numbers)) for i, e in enumerate(scored)]
    success = rate([bool(episode.success) for episode in scored], tasks)
    scores = [episode.score for episode in episodes if episode.score is not None]
    failed = sum(episode.status == "failed" for episode in episodes)
    return Evaluation(
        success=success.value,
        interval=success.interval,
        episodes=len(scored),
        score=fmean(scores) if scores else None,
        failed=failed,
        unscored=len(episodes) - len(scored) - failed,
    )


def verdict(episode: Episode) -> bool | None:
    """Return whether the episode succeeded, or None if it broke or has no outcome."""
    return None if episode.status == "failed" else episode.success


def task_of(episode: Episode, place: int) -> str | int:
    """Return the episode's task or else its group. With neither it is alone: its `place`."""
    return next(name for name in (episode.task, episode.group, place) if name is not None)
