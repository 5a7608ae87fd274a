"""TIPS: the right answer's likelihood as a potential."""

from typing import Literal

import numpy as np

from perstep.credit import Batch, Credit, Fraction, normalise, read_potential, turn_advantages

MEAN_SHAPING = 0.11  # the mean size to which TIPS scales its step rewards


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
