"""PPR: process rewards from principles, normalised by the outcome."""

import numpy as np

from perstep.credit import Batch, Rewards, read_signal


def ppr(
    batch: Batch,
    *,
    signal: str | None = None,
    missing: float | None = None,
) -> Rewards:
    """r_t gains p + success - 1, where p = (x + 1) / 2 is the step's score from 0 to 1.

    Our reading of PPR's ReNorm: no step of a failure gains, and no step of a success loses.
    """
    batch, x, _, _ = read_signal(batch, signal, missing, usual=("principles",))
    reward = batch.reward + (np.clip(x, -1, 1) + 1) / 2 + batch.success - 1
    return Rewards(batch, reward)
