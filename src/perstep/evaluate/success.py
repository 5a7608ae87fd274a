"""The share of episodes that succeed, and how sure it is."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from perstep.episode import Episode
from perstep.evaluate.intervals import rate

SEARCH = "search"  # in an episode's meta: whether its search chose it, and what that spent
SPENT = ("tokens", "judge_tokens", "calls", "seconds", "ran_out")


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
    episodes = list(results(episodes))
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


def searched(episode: Episode) -> dict[str, Any]:
    """Return what the search that made an episode noted in it, if one did."""
    note = episode.meta.get(SEARCH)
    return note if isinstance(note, dict) and isinstance(note.get("chosen"), bool) else {}


def results(episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Leave out what a search tried and dropped. What it chose counts from its first step."""
    for episode in episodes:
        if not (note := searched(episode)):
            yield episode
        elif note["chosen"]:
            yield episode.model_copy(update={"parent": None})


def verdict(episode: Episode) -> bool | None:
    """Return whether the episode succeeded, or None if it broke or has no outcome."""
    return None if episode.status == "failed" else episode.success


def task_of(episode: Episode, place: int) -> str | int:
    """Return the episode's task or else its group. With neither it is alone: its `place`."""
    return next(name for name in (episode.task, episode.group, place) if name is not None)
