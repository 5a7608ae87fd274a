"""Gated Reward Accumulation: step rewards count only in a success."""

import numpy as np

from perstep.credit import Batch, Rewards, as_return, read_signal, total


def g_ra(
    batch: Batch,
    *,
    threshold: float = 1.0,
    signal: str | None = None,
    missing: float | None = None,
) -> Rewards:
    """R = outcome + the step rewards, which count only if the outcome reaches `threshold`.

    Our reading of Gated Reward Accumulation.
    """
    batch, _, _, reward = read_signal(batch, signal, missing)
    gated = np.where(batch.outcome >= threshold, total(reward, batch.episode), batch.outcome)
    return as_return(batch, gated)
