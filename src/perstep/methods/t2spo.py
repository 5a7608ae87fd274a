"""T2SPO: credit for coming closer to a success."""

import numpy as np

from perstep.credit import Batch, Credit, StateKey, among_episodes, mean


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
