"""Step Pruner: a penalty for steps that a task did not need."""

import numpy as np

from perstep.credit import Batch, NonNegative, Rewards, as_return, read_signal, total


def step_pruner(batch: Batch, *, beta: NonNegative = 0.01, signal: str = "step_count") -> Rewards:
    """R = max(0, 1 - beta (steps - the fewest of the group's successes)), and 0 for a failure.

    Our reading of Step Pruner. The judge `step_count` gives each surplus step -1.
    """
    batch, x, _, _ = read_signal(batch, signal)
    worth = np.where(batch.success, np.maximum(0, 1 + beta * total(x, batch.episode)), 0.0)
    return as_return(batch, worth)
