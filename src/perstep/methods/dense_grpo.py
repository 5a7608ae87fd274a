"""DenseGRPO: a reward for each denoising step, under calibrated noise."""

from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from perstep import Episode
from perstep.core import signal
from perstep.credit import Batch, Credit, normalise, read_signal
from perstep.rollout import Plan

LEAST = 0.1


def dense_grpo(batch: Batch, *, use_std: bool = True, signal: str = "env") -> Credit:
    """A_t = z(x_t - x_(t-1); the group's steps at this turn), x being the score after a step.

    Our reading of DenseGRPO. A group starts alike, so the score at its start drops out.
    """
    batch, x, _, _ = read_signal(batch.whole(), signal)
    gain = x - np.where(batch.first, 0.0, np.roll(x, 1))
    advantages = normalise(gain, batch.same_turn, scale=use_std)
    return Credit(batch, advantages, batch.visitors(batch.same_turn) > 1, meta={"gain": gain})


def calibrated_noise(
    plan: Plan,
    *,
    noise_step: Annotated[float, Field(ge=0, le=1)] = 0.05,
    imbalance: Annotated[float, Field(ge=0, le=1)] = 0.5,
) -> list[Episode]:
    """Lower a step's noise where too many more of its draws lose than gain, and else raise it.

    Our reading of DenseGRPO's calibration, made after each update. The temperature is the most
    that any step gets. A policy that is no diffusion model is left as it is.
    """
    policy: Any = plan.rollouts.policy
    if not noise_step or not hasattr(policy, "with_noise"):
        return plan.play()
    scales = plan.memory.get("noise", [])
    episodes = plan.play(rollouts=replace(plan.rollouts, policy=policy.with_noise(scales)))
    surplus = [0.0, *map(_surplus_of_losses, zip_longest(*map(_gains, episodes)))]
    plan.memory["noise"] = [
        min(1.0, max(LEAST, scale + (-noise_step if lost > imbalance else noise_step)))
        for scale, lost in zip([*scales, *[1.0] * len(surplus)], surplus, strict=False)
    ]
    plan.metrics["least_noise"] = min(plan.memory["noise"])
    return episodes


def _gains(episode: Episode) -> list[float | None]:
    """The first step has no score before it, and so is not among these."""
    scores = [signal(step, "env") for step in episode.steps]
    return [None if a is None or b is None else b - a for a, b in pairwise(scores)]


def _surplus_of_losses(gains: tuple[float | None, ...]) -> float:
    known = [gain for gain in gains if gain is not None]
    return sum((gain < 0) - (gain > 0) for gain in known) / max(1, len(known))
