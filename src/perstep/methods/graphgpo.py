"""GraphGPO: credit for moving nearer to a success, on the graph of a group's states."""

from typing import Literal

import numpy as np

from perstep import text_of
from perstep.core import Floats
from perstep.credit import Batch, Credit, Fraction, Pool, Singleton, StateKey, highest, normalise


def graphgpo(
    batch: Batch,
    *,
    gamma: Fraction = 0.1,
    step_weight: float = 1.0,
    mode: Literal["mean_norm", "mean_std_norm"] = "mean_std_norm",
    episode_stats: Literal["episodes", "steps"] = "episodes",
    singleton: Singleton = "zero",
    state_key: StateKey = None,
) -> Credit:
    """A = N(R; the group) + step_weight N(10 gamma^d(next); the group's steps in this state).

    GraphGPO, arXiv 2605.26684. d is the fewest steps to the end of a success, along the steps of
    any of the group's episodes.
    """
    batch = batch.keyed(state_key)
    scale = mode == "mean_std_norm"
    counted = batch.once(batch.group) if episode_stats == "episodes" else None
    episode_term = normalise(batch.score, batch.group, counted, scale=scale, singleton=singleton)
    step_term = normalise(10 * gamma ** _distance_after(batch), batch.state, scale=scale)
    return Credit(batch, episode_term + step_weight * step_term, batch.visitors(batch.state) > 1)


def _distance_after(batch: Batch) -> Floats:
    """Return d of where each step led. With no way on, that is the group's largest d plus 1."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    goal, nowhere = batch.state.max() + 1, batch.state.max() + 2
    after = np.where(batch.last & batch.success, goal, _state_after(batch, nowhere))
    edges = after.astype(np.int32), batch.state.astype(np.int32)
    backwards = coo_array((np.ones(len(batch)), edges), shape=(nowhere + 1, nowhere + 1))
    distance = csgraph.dijkstra(backwards.tocsr(), indices=goal, unweighted=True)
    farthest = highest(np.nan_to_num(distance[batch.state], posinf=0), batch.group)
    return np.where(np.isfinite(distance[after]), distance[after], farthest + 1)


def _state_after(batch: Batch, nowhere: int) -> Pool:
    """The record has no state after a last step. It is that which followed the same observation."""
    seen = batch.pool(text_of(step.observation) or object() for step in batch.steps)
    following = np.roll(batch.state, -1)
    highest_after = highest(np.where(batch.last, -np.inf, following), seen)
    is_certain = highest_after == -highest(np.where(batch.last, -np.inf, -following), seen)
    return np.where(batch.last, np.where(is_certain, highest_after, nowhere), following).astype(
        np.intp
    )
