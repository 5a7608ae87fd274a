"""SIOP: a potential from the group's own answers."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from perstep import Episode
from perstep.credit import (
    Batch,
    Credit,
    Fraction,
    discount,
    normalise,
    read_potential,
    without_outcomes,
)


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
