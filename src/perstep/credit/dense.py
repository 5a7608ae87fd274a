"""Estimators that make step rewards by a rule of their own, and pass them through GAE."""

import numpy as np

from perstep.core import steps
from perstep.core.episode import Step
from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction, discount, total
from perstep.credit.result import Credit
from perstep.credit.signals import column, read_signal
from perstep.credit.states import StateKey
from perstep.credit.value import turn_advantages, turn_credit, with_values


def steptool(
    batch: Batch,
    *,
    bonus: float = 0.5,
    gamma: Fraction = 0.99,
    lam: Fraction = 1.0,
    whiten: bool = True,
    value: str = "value",
    signal: str | None = None,
    missing: float | None = 0.0,
) -> Credit:
    """r_t gains the step's judged contribution, and `bonus` if it made calls and all succeeded.

    StepTool. Their code multiplies each score by the number of scores after it; this does not.
    """
    batch, _, _, reward = read_signal(batch, signal, missing, usual=("contribution",))
    worked = column(batch, lambda step: bool(steps.calls(step)) and _executed(step))
    return turn_advantages(batch, reward + bonus * worked, value, gamma, lam, whiten)


def spa(
    batch: Batch,
    *,
    bonus: float = 0.5,
    gamma: Fraction = 0.99,
    lam: Fraction = 0.95,
    whiten: bool = True,
    value: str = "value",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """r_t = the step's predicted progress, plus `bonus` if it could be executed or is the last.

    SPA-RL. Progress should sum to the return. Whatever it misses is paid at the last step, so a
    poor estimator cannot change which episodes are best.
    """
    batch, progress, _, _ = read_signal(batch, signal, missing, usual=("progress",))
    missed = batch.last * total(batch.reward - progress, batch.episode)
    reward = progress + missed + bonus * np.maximum(column(batch, _executed), batch.last)
    return turn_advantages(batch, reward, value, gamma, lam, whiten)


def stepsearch(
    batch: Batch,
    *,
    step_weight: float = 0.6,
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    whiten: bool = True,
    value: str = "value",
    signal: str = "retrieval_gain",
    missing: float | None = None,
) -> Credit:
    """r_t gains step_weight times the step's new evidence, less its repeats.

    StepSearch. The judge `retrieval_gain` gives the signal.
    """
    batch, found, _, _ = read_signal(batch, signal, missing)
    return turn_advantages(batch, batch.reward + step_weight * found, value, gamma, lam, whiten)


def gigppo(
    batch: Batch,
    *,
    peer_weight: Fraction | None = None,
    gamma: Fraction = 0.95,
    lam: Fraction = 0.95,
    whiten: bool = True,
    value: str = "value",
    state_key: StateKey = None,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """GAE on V + peer_weight (the mean return of other episodes from this state - V).

    Our reading of GiGPPO, whose critic is given those returns as an input. Here they enter through
    one weight, by default that which best predicts the batch's returns.
    """
    batch, _, _, reward = read_signal(batch, signal, missing)
    batch, reward, values = with_values(batch, reward, value)
    state = batch.keyed(state_key).state
    own = batch.pool(zip(batch.episode.tolist(), state.tolist(), strict=True))
    returns, ones = discount(reward, gamma, batch), np.ones(len(batch))
    earned, visits = (total(x, state) - total(x, own) for x in (returns, ones))
    pull = (earned - visits * values) / np.maximum(visits, 1)
    if peer_weight is None:
        peer_weight = float(np.clip(pull @ (returns - values) / (pull @ pull or 1.0), 0, 1))
    return turn_credit(batch, reward, values + peer_weight * pull, gamma, lam, whiten)


def _executed(step: Step) -> bool:
    return step.meta.get("valid") is not False and not steps.errors(step)
