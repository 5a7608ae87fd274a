"""Estimators that give each turn a reward of its own, from the environment or a judge."""

from typing import Literal, TypeAlias

import numpy as np

from perstep.core import steps
from perstep.core.episode import Step, text_of
from perstep.credit.batch import Batch, Floats, Pool
from perstep.credit.operations import (
    Fraction,
    NonNegative,
    Singleton,
    among_episodes,
    discount,
    normalise,
    total,
)
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import column, read_signal

PoolName: TypeAlias = Literal["group", "turn", "batch"]


def gtpo(
    batch: Batch,
    *,
    gamma: Fraction = 0.9,
    pool: PoolName = "group",
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = z(the discounted return from a step; the steps of its group, turn or batch).

    Our reading of GTPO.
    """
    batch, _, _, reward = read_signal(batch, signal, missing)
    return compare_returns(batch, reward, gamma, pool, use_std)


def compare_returns(
    batch: Batch, reward: Floats, gamma: float, pool: PoolName, use_std: bool
) -> Credit:
    """Discount these rewards, and normalise the returns in the named pool."""
    peers = named_pool(batch, pool)
    advantages = normalise(discount(reward, gamma, batch), peers, batch.own, scale=use_std)
    return Credit(batch, advantages, batch.visitors(peers) > 1)


def mapo(
    batch: Batch,
    *,
    alpha: Fraction = 0.5,
    gamma: Fraction = 1.0,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = alpha z(return; the group's steps at this turn) + (1 - alpha) z(reward; the batch).

    Our reading of MAPO.
    """
    batch, _, _, reward = read_signal(batch, signal, missing)
    by_turn = normalise(discount(reward, gamma, batch), batch.same_turn, scale=True)
    by_batch = normalise(reward, batch.agent, scale=True)
    return Credit(batch, alpha * by_turn + (1 - alpha) * by_batch, batch.has_peer)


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


def ctc_grpo(
    batch: Batch,
    *,
    alpha: float = 15.0,
    std_min: NonNegative = 0.1,
    singleton: Singleton = "zero",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = (o - mean o) / max(sd o, std_min) + alpha (p - the episode's mean p), p a step's score.

    CTC-GRPO, from EIBench. Their alpha suits scores of a few hundredths.
    """
    batch, x, outcome, _ = read_signal(batch.whole(), signal, missing)
    episode_term = normalise(
        outcome,
        batch.group,
        batch.once(batch.group),
        scale=True,
        floor=std_min,
        singleton=singleton,
    )
    step_term = normalise(x, batch.pool(batch.episode.tolist()))
    return Credit(batch, episode_term + alpha * step_term, batch.has_peer)


def multi_signal(
    batch: Batch,
    *,
    signals: dict[str, float] | None = None,
    gamma: Fraction = 0.0,
    missing: float | None = None,
) -> Credit:
    """A = z(outcome) + the sum over `signals` of weight z(its discounted sum; this turn).

    Each signal is normalised by itself, so its weight does not depend on its scale.
    """
    weights = signals or {"reward": 1.0}
    for name in weights:
        batch = read_signal(batch, name, missing).batch
    advantages = among_episodes(batch.outcome if "reward" in weights else batch.score, batch)
    for name, weight in weights.items():
        returns = discount(read_signal(batch, name, missing).x, gamma, batch)
        advantages += weight * normalise(returns, batch.same_turn, scale=True)
    return Credit(batch, advantages, batch.has_peer)


@without_outcomes
def coach(
    batch: Batch, *, lam: Fraction = 0.0, signal: str | None = None, missing: float | None = 0.0
) -> Credit:
    """A_t = f_t + lam A_(t+1): a person's feedback f is the advantage, and silence is 0.

    COACH. `lam` is the trace that passes late feedback to earlier steps.
    """
    batch, x, _, _ = read_signal(batch, signal, missing, usual=("human", "label"))
    return Credit(batch, discount(x, lam, batch))


def named_pool(batch: Batch, name: PoolName) -> Pool:
    """Return the pools of a group, of one turn of a group, or of the whole batch."""
    return batch.group if name == "group" else batch.same_turn if name == "turn" else batch.agent


def _got_result(step: Step) -> bool:
    """Say whether a step was answered without an error, unless `meta["tool_result"]` says."""
    answered = bool(text_of(step.observation)) and not steps.errors(step)
    by_tool = isinstance(step.observation, str) or any(
        message.get("role") == "tool" for message in step.observation or ()
    )
    return bool(step.meta.get("tool_result", answered and by_tool))
