"""A²TGPO: information gain, normalised by turn, with adaptive clipping."""

import numpy as np

from perstep.credit import Batch, Credit, Fraction, discount, read_signal, standardise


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
