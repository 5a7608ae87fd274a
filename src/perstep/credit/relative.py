"""Estimators that compare returns within a group."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from perstep.core.arrays import Floats
from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction, Singleton, discount, normalise
from perstep.credit.states import StateKey


def grpo(
    batch: Batch,
    *,
    use_std: bool = True,
    eps: Annotated[float, Field(ge=0)] = 1e-6,
    leave_one_out: bool = False,
    singleton: Singleton = "zero",
) -> Floats:
    """A = (R - mean R) / (sd R + eps) over the group's episodes, the same at every step.

    Shao et al. 2024, DeepSeekMath. verl lets a lone episode keep its raw score: singleton="keep".
    """
    return normalise(
        batch.score,
        batch.group,
        batch.once(batch.group),
        scale=use_std,
        eps=eps,
        leave_one_out=leave_one_out,
        singleton=singleton,
    )


def gigpo(
    batch: Batch,
    *,
    gamma: Fraction = 0.95,
    step_weight: float = 1.0,
    mode: Literal["mean_norm", "mean_std_norm"] = "mean_norm",
    episode_stats: Literal["episodes", "steps"] = "episodes",
    singleton: Singleton = "zero",
    similarity: Fraction = 1.0,
    invalid_penalty: float = 0.0,
    state_key: StateKey = None,
) -> Floats:
    """A = N(R; the group) + step_weight N(discounted return; the group's steps in this state).

    Feng et al. 2025, GiGPO. Their code counts an episode once per step (episode_stats="steps")
    and lets a lone episode keep its raw score (singleton="keep"). `invalid_penalty` comes off
    both terms of a step whose `meta` has `valid: false`.
    """
    batch = batch.keyed(state_key, similarity)
    scale = mode == "mean_std_norm"
    penalty = invalid_penalty * np.array([s.meta.get("valid") is False for s in batch.steps])
    counted = batch.once(batch.group) if episode_stats == "episodes" else None
    scores = batch.score - penalty
    returns = discount(batch.reward, gamma, batch) - penalty
    episode_term = normalise(scores, batch.group, counted, scale=scale, singleton=singleton)
    return episode_term + step_weight * normalise(returns, batch.state, scale=scale)
