"""AC-Flow: an actor and a critic for denoising steps."""

import numpy as np

from perstep.credit import Batch, Credit, Positive, among_episodes, highest, with_values


def ac_flow(batch: Batch, *, advantage_clip: Positive = 5.0, value: str = "value") -> Credit:
    """A = clip(R' - V), where R' is the return, scaled to run from 0 to 1 over the batch.

    Our reading of AC-Flow. R' is the critic's target. `meta["warm_up"]` has z(R), which stands in
    for A until the critic is fit to be asked.
    """
    batch, returns, values = with_values(batch, batch.score, value)
    low, high = -highest(-returns, batch.agent), highest(returns, batch.agent)
    shaped = (returns - low) / np.where(high > low, high - low, 1.0)
    both = shaped - values, among_episodes(returns, batch)
    advantages, early = (np.clip(x, -advantage_clip, advantage_clip) for x in both)
    return Credit(batch, advantages, meta={"value_target": shaped, "warm_up": early})
