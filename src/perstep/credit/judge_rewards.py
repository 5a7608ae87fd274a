"""Paying judges' scores as step rewards, so that any estimator learns from them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from statistics import fmean

from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError, log
from perstep.core.paths import paths
from perstep.core.protocols import Metrics, Stage


def apply_judge_rewards(
    credit: Stage,
    scales: Mapping[str, float],
    episodes: list[Episode],
    averaged: Collection[str] = (),
) -> tuple[list[Episode], Metrics]:
    """Give credit as if r_t were r_t + Σ scale x_t, over the sources in `scales`.

    The step scores of a source in `averaged` are divided by the episode's number of steps, so that
    their total does not grow with its length.

    The episodes come back with the environment's own rewards, so that they still replay and
    their returns still measure the task.
    """
    paid = [
        _paid(episode, path, scales, averaged)
        for episode, path in zip(episodes, paths(episodes, episodes), strict=True)
    ]
    if lost := sum(new.status != old.status for new, old in zip(paid, episodes, strict=True)):
        log.warning("%d episodes lack a judge's verdict, and so get no advantages.", lost)
    credited, metrics = credit(paid)
    for new, old in zip(credited, episodes, strict=True):
        new.status = old.status
        for step, own in zip(new.steps, old.steps, strict=True):
            step.reward = own.reward
    return credited, metrics


def _paid(
    episode: Episode, path: Sequence[Step], scales: Mapping[str, float], averaged: Collection[str]
) -> Episode:
    """One that lost a verdict is passed as failed, which keeps it out of every baseline."""
    steps = [step.model_copy() for step in episode.steps]
    given = chain(episode.feedback, *(step.feedback for step in path))
    said = [entry for entry in given if entry.source in scales]
    if any("missing" in entry.meta for entry in said):
        return episode.model_copy(update={"steps": steps, "status": "failed"})
    if rival := next((entry for entry in said if "against" in entry.meta), None):
        raise InputError(f"{rival.source} compares pairs, and gives no reward: use --method mosaic")
    for source, scale in scales.items():
        divisor = len(path) if source in averaged else 1
        for step, earned in zip(steps, _earned(episode, path, source, divisor), strict=True):
            step.reward += scale * earned
    return episode.model_copy(update={"steps": steps})


def _earned(episode: Episode, path: Sequence[Step], source: str, divisor: int) -> Iterator[float]:
    """Yield each step's score / divisor, plus the rise in its value.

    The last has the episode's score too.
    """
    level = _said(episode, source, values=True) or 0.0
    for step in path:
        earned = (_said(step, source) or 0.0) / divisor
        if (value := _said(step, source, values=True)) is not None:
            earned, level = earned + value - level, value
        yield earned + (_said(episode, source) or 0.0) * (step is path[-1])


def _said(of: Step | Episode, source: str, *, values: bool = False) -> float | None:
    """Return a source's mean score or value. One that only sums up the steps' is left out."""
    own = (f for f in of.feedback if f.source == source and (f.kind == "value") == values)
    given = (f.score for f in own if f.target == "action" and "aggregate" not in f.meta)
    scores = [score for score in given if score is not None]
    return fmean(scores) if scores else None
