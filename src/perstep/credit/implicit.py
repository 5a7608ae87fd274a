"""Estimators for the step scores of an implicit reward model: log-ratios of two models."""

from functools import partial
from typing import Literal

from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction, Singleton, discount, mean, normalise, whitened
from perstep.credit.result import Credit
from perstep.credit.signals import read_signal


def prime(
    batch: Batch,
    *,
    process_gamma: Fraction = 1.0,
    outcome_gamma: Fraction = 1.0,
    whiten: bool = True,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = the sum to go of loo(x; the episodes' means of x), plus that of loo(outcome), whitened.

    PRIME, with a step in place of a token. loo subtracts the others' mean.
    """
    batch, x, outcome, _ = read_signal(batch, signal, missing, usual=("step_score",))
    loo = partial(normalise, pool=batch.group, counted=batch.once(batch.group), leave_one_out=True)
    process = loo(x, against=mean(x, batch.pool(batch.episode.tolist())))
    final = batch.last * loo(outcome)
    returns = discount(process, process_gamma, batch) + discount(final, outcome_gamma, batch)
    return Credit(batch, whitened(returns, batch.agent) if whiten else returns, batch.has_peer)


def istar(
    batch: Batch,
    *,
    base: Literal["rloo", "grpo", "dr-grpo"] = "rloo",
    step_weight: float = 1.0,
    step_pool: Literal["all", "first"] = "all",
    singleton: Singleton = "zero",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = N(outcome; the group) + step_weight N(x; the group's steps), N being that of `base`.

    iStar, first called OPRL. Their step baseline holds one step of each episode
    (step_pool="first").
    """
    batch, x, outcome, _ = read_signal(batch, signal, missing, usual=("step_score",))
    compare = partial(
        normalise,
        pool=batch.group,
        scale=base == "grpo",
        leave_one_out=base == "rloo",
        singleton=singleton,
    )
    once = batch.once(batch.group)
    step_term = compare(x, counted=once if step_pool == "first" else None)
    return Credit(batch, compare(outcome, counted=once) + step_weight * step_term, batch.has_peer)
