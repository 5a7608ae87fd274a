"""Per-step negatives: rejecting the step at which a failure lost the most value."""

from itertools import pairwise
from typing import Any

from perstep import Data, Episode
from perstep.core import Count, mean_return, own_places, played
from perstep.judges import continuations
from perstep.rollout import Rollouts
from perstep.transforms import better_branches, contrast, leads


def step_negatives(
    episodes: list[Episode],
    rollouts: Rollouts,
    memory: dict[str, Any],
    *,
    value_rollouts: Count = 5,
) -> Data:
    """Reject, in each failure, the first step of the lowest advantage V(after) - V(before).

    The step that is preferred is that of the best rollout from before it. Setlur et al. 2024.
    """
    rollouts = rollouts.reseeded(memory)
    lost = [e for e in played(episodes) if e.success is False and e.score is not None]
    states = [(episode, place) for episode in lost for place in own_places(episode)]
    found = iter(continuations(states, episodes, rollouts, value_rollouts, "negatives"))
    pairs = []
    for episode in lost:
        tries = [next(found) for _ in own_places(episode)]
        values = map(mean_return, [*tries, [episode]])
        falls = {
            n: before - after
            for n, (before, after) in enumerate(pairwise(values))
            if before is not None and after is not None and leads(before, after)
        }
        if falls:
            pit = max(falls, key=lambda n: round(falls[n], 9))
            for better in better_branches(tries[pit], episode)[:1]:
                pairs += contrast(better, episode, better.shared, 1)
    return Data(episodes, pairs=pairs)
