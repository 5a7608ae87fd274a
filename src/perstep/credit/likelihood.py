"""Estimators that reward a step for making the right answer more likely."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Any, Literal

import numpy as np

from perstep.core.episode import Episode
from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction, discount, normalise, standardise
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import read_potential, read_signal
from perstep.credit.value import turn_advantages

MEAN_SHAPING = 0.11  # the mean size to which TIPS scales its step rewards


def igpo(
    batch: Batch,
    *,
    norm: Literal["joint", "separate"] = "joint",
    gamma: Fraction = 1.0,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = the discounted sum of z(reward; the group): each step's gain, and last the outcome.

    IGPO. With norm="separate", gains and outcomes have a pool each.
    """
    batch, gain, outcome, _ = read_signal(
        batch, signal, missing, usual=("info_gain",), on_last=False
    )
    pool = batch.pool(batch.last.tolist()) if norm == "separate" else batch.group
    rewards = standardise(gain + batch.last * outcome, pool)
    return Credit(batch, discount(rewards, gamma, batch), batch.has_peer)


def a2tgpo(
    batch: Batch,
    *,
    gamma: Fraction = 1.0,
    alpha: float = 0.3,
    beta: Fraction = 0.3,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = z(outcome) + alpha (the discounted sum of u) / sqrt(its terms), u = z(gain; this turn).

    A²TGPO. The last step has no gain. A step's clip widths are scaled by 1 + beta tanh(u / 2).
    """
    batch, gain, outcome, _ = read_signal(
        batch, signal, missing, usual=("info_gain",), on_last=False
    )
    u = np.where(batch.last, 0.0, standardise(gain, batch.same_turn, ~batch.last))
    terms = np.maximum(batch.length - 1 - batch.turn, 1)
    final = batch.spread((outcome + gain)[batch.last])
    episode_term = standardise(final, batch.group, batch.once(batch.group))
    advantages = episode_term + alpha * discount(u, gamma, batch) / np.sqrt(terms)
    return Credit(batch, advantages, batch.has_peer, meta={"clip_scale": 1 + beta * np.tanh(u / 2)})


def tips(
    batch: Batch,
    *,
    baseline: Literal["group", "critic"] = "group",
    alpha: float | None = None,
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    whiten: bool = True,
    value: str = "value",
    signal: str | None = None,
) -> Credit:
    """r_t = alpha (Phi_t - Phi_(t-1)) for a potential Phi, which is 0 at the end.

    TIPS. With a critic, r and the outcome go through GAE. Without, the shaping would cancel in a
    return, so A = z(outcome) + z(r; this turn), and the last step gets the first term alone.
    By default alpha makes the mean size of r 0.11.
    """
    (batch, rise, outcome, _), before = read_potential(batch, signal, on_last=False)
    outcome, rise = batch.spread((outcome + rise)[batch.last]), np.where(batch.last, 0.0, rise)
    if baseline == "group":
        episode_term = normalise(outcome, batch.group, batch.once(batch.group), scale=True, ddof=0)
        step_term = normalise(rise, batch.same_turn, ~batch.last, scale=True, ddof=0)
        return Credit(batch, episode_term + ~batch.last * step_term, batch.has_peer)
    if alpha is None:
        sizes = np.abs(rise[np.abs(rise) > 1e-8])
        alpha = MEAN_SHAPING / float(sizes.mean()) if len(sizes) else 0.0
    reward = np.where(batch.last, outcome - alpha * before, alpha * rise)
    return turn_advantages(batch, reward, value, gamma, lam, whiten)


def _takes_lambda(estimator: Callable[..., Credit]) -> Callable[..., Credit]:
    """Offer the argument `lambda_` as the setting `lambda`, which Python cannot spell."""

    @wraps(estimator)
    def renamed(batch: Batch, **settings: Any) -> Credit:
        return estimator(batch, **{k.replace("lambda", "lambda_"): v for k, v in settings.items()})

    batch, weight, *others = inspect.signature(estimator).parameters.values()
    kind = batch.POSITIONAL_ONLY  # the one kind of parameter that may bear a keyword's name
    named = [batch.replace(kind=kind), weight.replace(name="lambda", kind=kind), *others]
    vars(renamed)["__signature__"] = inspect.Signature(named)
    return renamed


@without_outcomes
@_takes_lambda
def siop(
    batch: Batch, *, lambda_: Fraction = 0.5, gamma: Fraction = 1.0, signal: str | None = None
) -> Credit:
    """r_t = q (log p_t - log p_(t-1)), and last (1 - lambda) q; A = the discounted sum of z(r).

    SIOP. q is the reliability of the episode's own answer, and p that answer's probability, both
    from the judge `self_consistency`. Without that judge the outcome stands for q. An episode of
    one step earns the last term alone.
    """
    known = (e.outcome is not None or not math.isnan(_reliability(e)) for e in batch.episodes)
    batch = batch.where(batch.spread(known) > 0, "both a judged reliability and an outcome")
    usual = ("self_consistency", "answer_logprob")
    (batch, rise, outcome, _), _ = read_potential(batch, signal, usual=usual, floor=math.log(1e-8))
    judged = batch.spread(map(_reliability, batch.episodes))
    q = np.where(np.isnan(judged), outcome, judged)
    only_step = batch.last & (batch.turn == 0)
    reward = q * (~only_step * rise + batch.last * (1 - lambda_))
    advantages = discount(normalise(reward, batch.group, scale=True), gamma, batch)
    return Credit(batch, advantages, batch.has_peer, meta={"shaped_reward": reward})


def _reliability(episode: Episode) -> float:
    given = (f.meta.get("reliability") for f in episode.feedback if f.source == "self_consistency")
    return next((float(q) for q in given if isinstance(q, int | float)), math.nan)
