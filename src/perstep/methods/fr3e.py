"""FR3E: exploring again from uncertain turns."""

from functools import partial

import numpy as np

from perstep import Episode
from perstep.core import Count
from perstep.credit import Batch, Credit, Tree, denoise, mean
from perstep.rollout import Rollouts, before_uncertain
from perstep.transforms import add_branches


def fr3e(batch: Batch) -> Credit:
    """A = V(the step) - V(the last fork before it), V the mean return of the episodes through it.

    Our reading of FR3E: the steps between two forks share the change in value between them.
    """
    tree = Tree(batch)
    batch = tree.batch
    value = tree.of_steps(batch.score)
    roots = tree.root[tree.node]
    value[roots] = mean(batch.score, roots, batch.first)
    start = value[tree.last_fork()]
    return Credit(batch, denoise(value - start, np.abs(start))[tree.node], batch.has_peer)


def at_uncertain_turns(
    episodes: list[Episode], rollouts: Rollouts, *, width: Count = 2, branches: Count = 3
) -> list[Episode]:
    """Redo each episode's `width` most uncertain turns, `branches` times each. FR3E."""
    return add_branches(
        episodes, rollouts, at=partial(before_uncertain, width=width), branches=branches
    )
