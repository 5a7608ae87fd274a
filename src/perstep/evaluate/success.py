"""The share of episodes that succeed, or else their mean return, and how sure it is."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from perstep.core.episode import Episode, Message, text_of, valid_text
from perstep.evaluate.intervals import mean, rate, task_mean

SEARCH = "search"  # in an episode's meta: whether its search chose it, and what that spent
SPENT = ("tokens", "judge_tokens", "calls", "seconds", "ran_out")


class Evaluation(BaseModel):
    """Success with its 95% interval, and the mean return, over the episodes with a verdict.

    Where success is not defined, the interval and the count are those of the return.
    """

    success: float | None
    interval: tuple[float, float]
    episodes: int
    score: float | None = None
    failed: int = 0
    unscored: int = 0
    rewards: dict[str, float] = {}  # the mean of each part of the return, before its weight

    @model_serializer(mode="wrap")
    def _without_empty_rewards(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key != "rewards" or value}

    @property
    def by_return(self) -> bool:
        """Whether the return leads, since success is not defined."""
        return self.success is None and self.score is not None

    @property
    def measure(self) -> str:
        """The name of the figure that leads."""
        return "return" if self.by_return else "success"

    def beats(self, other: "Evaluation") -> bool:
        """Compare by success and then by return, or by return alone if it leads in either."""
        ours, theirs = (-math.inf if e.score is None else e.score for e in (self, other))
        if self.by_return or other.by_return:
            return ours > theirs
        return (self.success or 0.0, ours) > (other.success or 0.0, theirs)

    def as_return(self) -> str:
        """A model that has earned nothing yet has a rate of success, with no return's interval."""
        return str(self) if self.by_return or self.score is None else f"{self.score:.3f}"

    def __str__(self) -> str:
        low, high = self.interval
        if self.by_return:
            lead = f"{self.score:.3f}" + (f" ({low:.3f} to {high:.3f})" if low < high else "")
        elif self.success is None:
            lead = "unknown"
        else:
            lead = f"{self.success:.0%} ({low:.0%} to {high:.0%})"
        left_out = {"failed": self.failed, "unscored": self.unscored}
        return ", ".join([lead, *(f"{n} {why} left out" for why, n in left_out.items() if n)])


class Result(NamedTuple):
    """All that `evaluate` needs of an episode, for a caller that cannot hold the episodes."""

    task: str
    success: bool | None
    score: float | None
    is_failed: bool
    is_dense: bool
    is_stated: bool
    parts: dict[str, float]

    @classmethod
    def of(cls, episode: Episode, place: int) -> "Result":
        kinds = episode.status == "failed", is_dense(episode), is_stated(episode)
        return cls(
            task_of(episode, place), verdict(episode), episode.score, *kinds, parts_of(episode)
        )


def evaluate(episodes: Sequence[Episode]) -> Evaluation:
    """Measure success. Failed episodes are counted, and are neither wins nor losses."""
    return evaluate_results([Result.of(e, place) for place, e in enumerate(results(episodes))])


def evaluate_results(given: Sequence[Result]) -> Evaluation:
    """As `evaluate`, from the episodes' results alone."""
    by_return = return_leads(any(r.is_dense for r in given), any(r.is_stated for r in given))
    with_score = [r for r in given if r.score is not None]
    scores = [r.score for r in given if r.score is not None]
    scored = with_score if by_return else [r for r in given if r.success is not None or r.is_dense]
    tasks = _task_numbers(scored)
    lead = mean(scores, tasks) if by_return else rate([bool(r.success) for r in scored], tasks)
    failed = sum(r.is_failed for r in given)
    return Evaluation(
        success=None if by_return else lead.value,
        interval=lead.interval,
        episodes=len(scored),
        score=task_mean(scores, _task_numbers(with_score)),
        failed=failed,
        unscored=len(given) - len(scored) - failed,
        rewards=_part_means(given),
    )


def parts_of(episode: Episode) -> dict[str, float]:
    """Return the score of each reward that applied to an episode, by its name."""
    parts = () if episode.status == "failed" else episode.reward_parts
    return {part.source: part.score for part in parts if part.score is not None}


def _part_means(given: Sequence[Result]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for result in given for name in result.parts):
        having = [result for result in given if name in result.parts]
        means[name] = task_mean([r.parts[name] for r in having], _task_numbers(having)) or 0.0
    return means


def is_dense(episode: Episode) -> bool:
    """Say whether an episode has a return, from rewards that tell nothing of success."""
    return episode.rewards_only and episode.success is None and episode.score is not None


def is_stated(episode: Episode) -> bool:
    """Say whether an episode's success rests on more than its last reward."""
    return not episode.rewards_only and episode.success is not None and episode.score is not None


def return_leads(any_dense: bool, any_stated: bool) -> bool:
    """Say whether success is undefined for a set of episodes, which is decided for all at once.

    Beside dense episodes, one that happened to earn only a final 0 or 1 is no verdict. But an
    environment that states some verdicts does define success, and its dense episodes fell short.
    """
    return any_dense and not any_stated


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


def task_of(episode: Episode, place: int) -> str:
    """Return what an interval samples an episode with: its task, its group, or how it opens.

    One that has none of these is alone, under its `place`.
    """
    if (name := episode.group if episode.task is None else episode.task) is not None:
        return name
    whole, request = opening_digests(episode)
    return f"task-{whole:012x}" if request else f"\n{place}"


def opening_digests(episode: Episode) -> tuple[int, int]:
    """Return digests of the first messages, with and without the instructions. No text gives 0."""
    messages = episode.messages or (episode.steps[0].context if episode.steps else None) or []
    request = [one for one in messages if one.get("role") not in ("system", "developer")]
    return _digest(messages), _digest(request)


def _digest(messages: Sequence[Message]) -> int:
    text = valid_text(text_of(messages)).strip()
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) if text else 0


def _task_numbers(given: Iterable[Result]) -> list[int]:
    numbers: dict[object, int] = {}
    return [numbers.setdefault(result.task, len(numbers)) for result in given]
