"""Writing an estimator's advantages into episodes, and reporting what it had to go on."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from perstep.credit.batch import Batch, Flags, Floats
from perstep.episode import Episode
from perstep.errors import InputError, log
from perstep.parts import Metrics

FEW = 0.05  # a share of compared steps below this is worth a warning


def assign(
    episodes: Sequence[Episode],
    estimator: Callable[[Batch], Any],
    compares: Literal["group", "state"] = "group",
) -> tuple[list[Episode], Metrics]:
    """Return copies of the episodes with an advantage on each step, or None where it has none."""
    copies = [_without_advantages(episode) for episode in episodes]
    batch = Batch(copies)
    if len(batch):
        for step, advantage in zip(batch.steps, _run(estimator, batch).tolist(), strict=True):
            step.advantage = advantage
    alone = batch.visitors(batch.group) == 1
    compared = batch.visitors(batch.state if compares == "state" else batch.group) > 1
    metrics = {
        "compared": float(compared.mean()) if len(batch) else 0.0,
        "unscored": sum(episode.score is None for episode in episodes),
        "alone": len(set(batch.episode[alone].tolist())),
    }
    _warn(episodes, batch, compared, alone)
    return copies, metrics


def _without_advantages(episode: Episode) -> Episode:
    steps = [step.model_copy(update={"advantage": None}) for step in episode.steps]
    for step in steps:
        if step.tokens and step.tokens.advantages:
            step.tokens = step.tokens.model_copy(update={"advantages": None})
    return episode.model_copy(update={"steps": steps})


def _run(estimator: Callable[[Batch], Any], batch: Batch) -> Floats:
    advantages = np.asarray(estimator(batch), dtype=np.float64)
    if advantages.shape != (len(batch),):
        raise InputError(f"the estimator gave shape {advantages.shape} for {len(batch)} steps")
    if not np.isfinite(advantages).all():
        raise InputError("the estimator gave an advantage that is not a finite number")
    return advantages + 0.0  # turns -0.0 into 0.0


def _warn(episodes: Sequence[Episode], batch: Batch, compared: Flags, alone: Flags) -> None:
    if unknown := sum(e.outcome is None and e.status in ("done", "truncated") for e in episodes):
        log.warning(
            "%d episodes have no outcome, and so get no advantages. "
            "Where step rewards are the whole score, give an outcome of 0.",
            unknown,
        )
    later = compared[~batch.first]  # first steps share a state whether or not any other recurs
    if len(batch) and alone.mean() > 1 - FEW:
        log.warning(
            "Only %.0f%% of steps had a comparison: nearly every episode is alone in its group. "
            "Credit needs several episodes with the same 'group' or 'task'.",
            100 * compared.mean(),
        )
    elif len(later) and later.mean() < FEW:
        log.warning(
            "Only %.0f%% of steps after the first had a comparison: states do not recur, so "
            "credit falls back to the group baseline. A coarser 'state' would let steps meet.",
            100 * later.mean(),
        )
