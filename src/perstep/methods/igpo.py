"""IGPO: information gain as the reward of a turn."""

from typing import Literal

from perstep.credit import Batch, Credit, Fraction, discount, read_signal, standardise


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
