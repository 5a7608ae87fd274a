"""Estimators that weigh a judge's scores, which run from -1 to 1, against the outcome."""

import numpy as np

from perstep.core import steps
from perstep.credit.batch import Batch
from perstep.credit.operations import (
    Fraction,
    NonNegative,
    highest,
    mean,
    normalise,
)
from perstep.credit.relative import as_grpo
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import column, complete, read_signal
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
    return as_grpo(batch, worth, use_std)


@without_outcomes
def spark(batch: Batch, *, use_std: bool = True, signal: str = "critique") -> Credit:
    """A = z(R), where R is 0 if `outline` faults a step, and else (1 + the lowest verdict) / 2.

    Our reading of SPARK. No outcome is read, so the form is all that keeps a policy from padding
    its answer with what the judge likes.
    """
    batch, x, _, _ = read_signal(batch, signal)
    faulted = column(batch, lambda step: (steps.signal(step, "outline") or 0) < 0)
    worth = (1 - highest(faulted, batch.episode)) * (1 - highest(-x, batch.episode)) / 2
    return as_grpo(batch, worth, use_std)


def banked(batch: Batch, *, bonus: NonNegative = 0.5, use_std: bool = True) -> Credit:
    """A = z(R + bonus b; the attempts that were told the same), for the search `banks`.

    Our reading of TMAS. For a success that drew on experience, b is the share of its group's first
    attempts that failed. For an attempt that was to explore, it is 1 if that did, and else -1.
    """
    told = [own if isinstance(own := e.meta.get("bank"), dict) else {} for e in batch.episodes]
    counted, first = batch.once(batch.group), batch.spread(not own for own in told) > 0
    hardness = mean((~batch.success).astype(np.float64), batch.group, counted & first)
    drew = batch.spread(own.get("name") == "experience" for own in told) * batch.success
    explored = batch.spread(2 * own["novel"] - 1 if "novel" in own else 0 for own in told)
    peers = batch.pool((told[i].get("round"), told[i].get("name")) for i in batch.episode)
    worth = batch.score + bonus * (drew * hardness + explored)
    advantages = normalise(worth, peers, batch.once(peers), scale=use_std)
    return Credit(batch, advantages, batch.visitors(peers) > 1)
