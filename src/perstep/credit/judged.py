"""Estimators that weigh a judge's scores, which run from -1 to 1, against the outcome."""

import numpy as np

from perstep import steps
from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction, NonNegative, among_episodes, normalise
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import complete, read_signal
from perstep.credit.value import turn_advantages


def capo(
    batch: Batch,
    *,
    judge_weight: NonNegative = 0.5,
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = 0.0,
) -> Credit:
    """A = z(R - judge_weight [the step was judged wrong]; the group's steps).

    Our reading of CAPO. With a weight below 1, a wrong step of a success still beats a failure.
    """
    batch, x, _, _ = read_signal(batch, signal, missing, usual=("hindsight", "label"))
    worth = batch.score - judge_weight * (x < 0)
    return Credit(batch, normalise(worth, batch.group, scale=use_std), batch.has_peer)


def ppr(
    batch: Batch,
    *,
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    whiten: bool = True,
    value: str = "value",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """r_t gains p + success - 1, where p = (x + 1) / 2 is the step's score from 0 to 1; then GAE.

    Our reading of PPR's ReNorm: no step of a failure gains, and no step of a success loses.
    """
    batch, x, _, _ = read_signal(batch, signal, missing, usual=("principles",))
    reward = batch.reward + (np.clip(x, -1, 1) + 1) / 2 + batch.success - 1
    return turn_advantages(batch, reward, value, gamma, lam, whiten)


@without_outcomes
def graded(
    batch: Batch, *, judge_weight: NonNegative = 0.5, use_std: bool = True, signal: str = "rubric"
) -> Credit:
    """A = z(R + judge_weight x), where x is a judge's score of the whole episode.

    R is 0 in a group that has no outcomes. Beside episodes that have one, those without get none.
    """
    scored = {e.group for e in batch.episodes if e.outcome is not None} - {None}
    known = batch.spread(e.outcome is not None or e.group not in scored for e in batch.episodes)
    batch = batch.where(known > 0, "the outcome that others of their group have")
    given = (steps.signal(episode, signal) for episode in batch.episodes)
    x = batch.spread(np.nan if score is None else score for score in given)
    batch, x = complete(batch, x, f"a score from {signal!r} on the episode")
    worth = batch.score + judge_weight * x
    return Credit(batch, among_episodes(worth, batch, scale=use_std), batch.has_peer)
