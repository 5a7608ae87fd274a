"""Giving credit on other rewards than the log's: a judge's scores, or a reward shaping's.

The episodes come back with the environment's own rewards, so that they still replay and their
returns still measure the task.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError, log
from perstep.core.paths import paths
from perstep.core.protocols import Metrics
from perstep.credit.assign import warn_of_outcomes
from perstep.credit.batch import Batch
from perstep.credit.result import Rewards, needs_outcome

Assign: TypeAlias = Callable[[list[Episode]], tuple[list[Episode], Metrics]]
"""What gives episodes their advantages, and returns copies of them in the same order."""


def apply_shaping(
    credit: Assign, shaping: Callable[[Batch], Any], episodes: list[Episode]
) -> tuple[list[Episode], Metrics]:
    """Give credit on the rewards that a shaping returns, one for each step of a whole episode.

    An episode that the shaping could not read gets no advantages, and is in no baseline.
    """
    if needs_outcome(shaping):
        warn_of_outcomes(episodes)
    batch = Batch(episodes, needs_outcome=needs_outcome(shaping)).whole()
    read, values = _checked(shaping(batch) if len(batch) else [], batch)
    rows = np.split(values, np.flatnonzero(read.first)[1:])
    rewards = {id(e): row.tolist() for e, row in zip(read.episodes, rows, strict=False)}
    credited, metrics = credit([_reshaped(e, rewards.get(id(e))) for e in episodes])
    for new, old in zip(_restored(credited, episodes), episodes, strict=True):
        for step, reward in zip(new.steps, rewards.get(id(old), ()), strict=False):
            if step.advantage is not None:
                step.meta = step.meta | {"shaped_reward": reward}
    return credited, metrics


def _checked(result: Any, batch: Batch) -> Rewards:
    if result is None:
        raise InputError("the shaping returned nothing: it must return one reward a step")
    read, given = result if isinstance(result, Rewards) else (batch, result)
    values = np.asarray(given, dtype=np.float64)
    if values.shape != (len(read),):
        raise InputError(f"the shaping gave shape {values.shape} for {len(read)} steps")
    if not np.isfinite(values).all():
        raise InputError("the shaping gave a reward that is not a finite number")
    return Rewards(read, values)


def _reshaped(episode: Episode, rewards: list[float] | None) -> Episode:
    """One without rewards is passed as failed, which keeps it out of every baseline."""
    if rewards is None:
        return episode.model_copy(update={"status": "failed"}) if episode.own_steps else episode
    *earlier, last = rewards
    paid = zip(episode.steps, [*earlier, 0.0], strict=True)
    steps = [s if s.reward == new else s.model_copy(update={"reward": new}) for s, new in paid]
    return episode.model_copy(update={"steps": steps, "outcome": last})


def _restored(credited: list[Episode], originals: list[Episode]) -> list[Episode]:
    for new, old in zip(credited, originals, strict=True):
        new.status, new.outcome = old.status, old.outcome
        for step, own in zip(new.steps, old.steps, strict=True):
            if step.reward != own.reward:
                step.reward = own.reward
    return credited


def apply_judge_rewards(
    credit: Assign,
    scales: Mapping[str, float],
    episodes: list[Episode],
    averaged: Collection[str] = (),
) -> tuple[list[Episode], Metrics]:
    """Give credit as if r_t were r_t + Σ scale x_t, over the sources in `scales`.

    The step scores of a source in `averaged` are divided by the episode's number of steps, so that
    their total does not grow with its length.
    """
    paid = [
        _with_judge_rewards(episode, path, scales, averaged)
        for episode, path in zip(episodes, paths(episodes, episodes), strict=True)
    ]
    if lost := sum(new.status != old.status for new, old in zip(paid, episodes, strict=True)):
        log.warning("%d episodes lack a judge's verdict, and so get no advantages.", lost)
    credited, metrics = credit(paid)
    return _restored(credited, episodes), metrics


def _with_judge_rewards(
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
        if step is path[-1]:
            earned += _said(episode, source) or 0.0
        yield earned


def _said(of: Step | Episode, source: str, *, values: bool = False) -> float | None:
    """Return a source's mean score or value. One that only sums up the steps' is left out."""
    own = (f for f in of.feedback if f.source == source and (f.kind == "value") == values)
    given = (f.score for f in own if f.target == "action" and "aggregate" not in f.meta)
    scores = [score for score in given if score is not None]
    return fmean(scores) if scores else None
