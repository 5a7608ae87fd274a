"""IPR: the policy's own continuations against an expert's."""

from collections.abc import Sequence
from itertools import compress, permutations, repeat
from typing import Any

from perstep import Data, Episode, InputError
from perstep.core import Count, Metrics, mean_return, own_places, played
from perstep.judges import continuations
from perstep.rollout import Rollouts
from perstep.transforms import Margin, contrast, differ_at, leads


def against_expert(
    episodes: list[Episode],
    rollouts: Rollouts,
    memory: dict[str, Any],
    *,
    value_rollouts: Count = 5,
    pair_margin: Margin = 0.01,
) -> tuple[Data, Metrics]:
    """Play on from each of the expert's states, and prefer whichever side is clearly the better.

    It must lead by the margin in its return, and in its first step's value, the mean return of
    rollouts after that step. From the start, the return alone decides. Xiong et al. 2024, IPR.
    """
    rollouts = rollouts.reseeded(memory)
    experts = [episode for episode in played(episodes) if episode.score is not None]
    if not experts:
        raise InputError("against_expert needs episodes with an outcome, which --env can replay")
    states = [(episode, place) for episode in experts for place in own_places(episode)]
    tries = continuations(states, episodes, rollouts, 1, "explore")
    ranked = [
        (place, better, worse)
        for (expert, place), tried in zip(states, tries, strict=True)
        for own in tried
        for better, worse in permutations([expert, own])
        if leads(better.score, worse.score, pair_margin)
    ]
    split = [(n, a, b) for n, a, b in ranked if n and differ_at(a, b, n)]
    values = _values([(e, n + 1) for n, a, b in split for e in (a, b)], rollouts, value_rollouts)
    clear = map(leads, values[::2], values[1::2], repeat(pair_margin))
    kept = [*(pair for pair in ranked if not pair[0]), *compress(split, clear)]
    pairs = [pair for n, a, b in kept for pair in contrast(a, b, n)]
    return Data(episodes, pairs=pairs), {"without_outcome": len(played(episodes)) - len(experts)}


def _values(
    states: Sequence[tuple[Episode, int]], rollouts: Rollouts, count: int
) -> list[float | None]:
    """Return the mean return from each state. At an episode's end, that is its own."""
    going = [(episode, taken) for episode, taken in states if taken < len(episode.steps)]
    tries = iter(continuations(going, [], rollouts, count, "step-value"))
    return [mean_return(next(tries) if n < len(e.steps) else [e]) for e, n in states]
