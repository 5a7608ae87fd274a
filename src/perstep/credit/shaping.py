"""Estimators that change what an episode is worth, or where in it the reward falls.

The log keeps its own rewards and outcomes.
"""

import numpy as np

from perstep.core.episode import canonical
from perstep.credit.batch import Batch, number
from perstep.credit.operations import (
    Fraction,
    NonNegative,
    among_episodes,
    highest,
    mean,
    softmax,
    total,
)
from perstep.credit.relative import as_grpo
from perstep.credit.result import Credit
from perstep.credit.signals import column, read_signal, read_turn_scores
from perstep.credit.states import StateKey
from perstep.credit.turns import PoolName, compare_returns


def g_ra(
    batch: Batch,
    *,
    threshold: float = 1.0,
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """R = outcome + the step rewards, which count only if the outcome reaches `threshold`.

    Our reading of Gated Reward Accumulation.
    """
    batch, _, _, reward = read_signal(batch.whole(), signal, missing)
    gated = np.where(batch.outcome >= threshold, total(reward, batch.episode), batch.outcome)
    return as_grpo(batch, gated, use_std)


def best_turn(
    batch: Batch,
    *,
    retention: NonNegative = 0.0,
    turn_penalty: NonNegative = 0.0,
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """R = the best turn - retention (the best - the last) - turn_penalty (turns - 1).

    With both weights above 0, our reading of PRE-GRPO.
    """
    batch, x, _, _ = read_turn_scores(batch.whole(), signal, missing)
    peak, final = highest(x, batch.episode), batch.spread(x[batch.last])
    worth = peak - retention * (peak - final) - turn_penalty * (batch.length - 1)
    return as_grpo(batch, worth, use_std)


def worst_turn(
    batch: Batch,
    *,
    alpha: Fraction = 1.0,
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """R = alpha (the worst turn) + (1 - alpha) (the mean turn).

    With alpha below 1, our reading of SaFeR-Steer.
    """
    batch, x, _, _ = read_turn_scores(batch.whole(), signal, missing)
    worth = -alpha * highest(-x, batch.episode) + (1 - alpha) * mean(x, batch.episode)
    return as_grpo(batch, worth, use_std)


def step_pruner(
    batch: Batch, *, beta: NonNegative = 0.01, use_std: bool = True, signal: str = "step_count"
) -> Credit:
    """R = max(0, 1 - beta (steps - the fewest of the group's successes)), and 0 for a failure.

    Our reading of Step Pruner. The judge `step_count` gives each surplus step -1.
    """
    batch, x, _, _ = read_signal(batch.whole(), signal)
    worth = np.where(batch.success, np.maximum(0, 1 + beta * total(x, batch.episode)), 0.0)
    return as_grpo(batch, worth, use_std)


def ufo(
    batch: Batch, *, decay: Fraction = 0.5, repeat_penalty: NonNegative = 0.5, use_std: bool = True
) -> Credit:
    """R = return decay^(earlier attempts) - repeat_penalty (1 - distinct answers / answers).

    Unary Feedback as Observation. A step's answer is its `meta["answer"]`, or
    else its text. A step whose `meta` has `valid: false` is no attempt.
    """
    batch = batch.whole()
    valid = column(batch, lambda step: step.meta.get("valid") is not False)
    answers = (canonical(step.meta.get("answer", step.text)).strip() for step in batch.steps)
    same = number(zip(batch.episode.tolist(), answers, strict=True))
    distinct = total(valid / np.maximum(total(valid, same), 1), batch.episode)
    attempts = total(valid, batch.episode)
    repeats = (attempts - distinct) / np.maximum(attempts, 1)
    earned = batch.score * decay ** total(valid * ~batch.last, batch.episode)
    return as_grpo(batch, earned - repeat_penalty * repeats, use_std)


def waypoints(
    batch: Batch, *, alpha: Fraction = 0.3, use_std: bool = True, signal: str = "waypoints"
) -> Credit:
    """R = the return, plus for a failure alpha (the share of waypoints that its actions name).

    Our reading of the Waypoint Coverage Reward. The judge `waypoints` gives each step's share.
    """
    batch, x, _, _ = read_signal(batch.whole(), signal)
    return as_grpo(batch, batch.score + ~batch.success * alpha * total(x, batch.episode), use_std)


def redistribute(
    batch: Batch,
    *,
    sharpness: NonNegative = 1.0,
    gamma: Fraction = 0.0,
    pool: PoolName = "group",
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """r_t = R softmax(sharpness x)_t over the episode; A = z(the discounted sum of r).

    The shares of the return R add up to it, whatever the importances x. Equal ones share evenly.
    """
    batch, x, _, _ = read_signal(batch.whole(), signal, missing, usual=("attribution",))
    reward = batch.score * softmax(sharpness * x, batch.episode)
    credit = compare_returns(batch, reward, gamma, pool, use_std)
    return Credit(batch, credit.advantages, credit.compared, meta={"shaped_reward": reward})


def t2spo(
    batch: Batch, *, step_weight: float = 0.1, state_key: StateKey = None, use_std: bool = True
) -> Credit:
    """A = z(R) + step_weight (d(state) - d(next)), d being the steps left to a success.

    Our reading of T2SPO: d is the mean over the visits of the group's successes, where theirs is a
    regression on past ones. A step from or to a state that no success visited gets z(R) alone.
    """
    batch = batch.keyed(state_key)
    distance = mean(batch.length - batch.turn, batch.state, batch.success)
    ahead = np.where(batch.last, 0.0, np.roll(distance, -1))
    known = (distance > 0) & np.where(batch.last, batch.success, ahead > 0)
    episode_term = among_episodes(batch.score, batch, scale=use_std)
    advantages = episode_term + step_weight * known * (distance - ahead)
    return Credit(batch, advantages, batch.visitors(batch.state) > 1)
