"""MT-GRPO: advantages from turn rewards and the outcome."""

import numpy as np

from perstep import Step, text_of
from perstep.core import tool_errors
from perstep.credit import (
    Batch,
    Credit,
    NonNegative,
    among_episodes,
    column,
    discount,
    read_signal,
    total,
)


def mt_grpo(
    batch: Batch,
    *,
    turn_coef: float = 1.0,
    eps: NonNegative = 1e-4,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = z(outcome), plus turn_coef z(u) up to the first step that got a tool's result.

    MT-GRPO. u is the sum of an episode's turn rewards. An episode with no
    result gets z(u + outcome). Their code gives a lone episode NaN; this gives 0.
    """
    batch, x, outcome, _ = read_signal(batch.whole(), signal, missing)
    turn_reward = total(x, batch.episode)
    z_outcome, z_turn, z_sum = (
        among_episodes(y, batch, eps=eps) for y in (outcome, turn_reward, outcome + turn_reward)
    )
    results = column(batch, _got_result)
    count = total(results, batch.episode)
    early = discount(results, 1.0, batch) == count
    advantages = np.where(count > 0, z_outcome + turn_coef * early * z_turn, z_sum)
    return Credit(batch, advantages, batch.has_peer)


def _got_result(step: Step) -> bool:
    """Say whether a step was answered without an error, unless `meta["tool_result"]` says."""
    answered = bool(text_of(step.observation)) and not tool_errors(step)
    by_tool = isinstance(step.observation, str) or any(
        message.get("role") == "tool" for message in step.observation or ()
    )
    return bool(step.meta.get("tool_result", answered and by_tool))
