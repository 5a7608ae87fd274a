"""True advantages, estimated by playing on many times from every state of some episodes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import fmean

import numpy as np

from perstep.core.arrays import Floats
from perstep.core.console import stderr
from perstep.core.episode import Episode, Step, text_of
from perstep.core.errors import InputError, log
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts

ATTEMPTS = 8


def advantages(episodes: Sequence[Episode], rollouts: Rollouts, count: int) -> Floats:
    """Return two independent estimates of Q - V for each step, each from half of `count` rollouts.

    Only steps with the very same past share rollouts: whether a declared state holds all that
    matters is among the things that an audit should find out.
    """
    pasts = [list(_pasts(episode)) for episode in episodes]
    points: dict[Hashable, Branch] = {}
    for episode, past in zip(episodes, pasts, strict=True):
        points |= {key: Branch(episode, t) for t, key in enumerate(past) if key not in points}
    stderr.print(f"Playing on {count} times from each of {len(points):,} states.")
    futures = _futures(points, rollouts, count)
    return np.array(
        [
            [
                advantage
                for episode, past in zip(episodes, pasts, strict=True)
                for advantage in _along(episode, [futures[key][half::2] for key in past])
            ]
            for half in (0, 1)
        ]
    )


def _along(episode: Episode, futures: Sequence[Sequence[Episode]]) -> Iterator[float]:
    """V is the mean return from a state. Q is the mean over the times that the action was taken.

    Where it had the result that it had in the episode, the next state's V stands for the return.
    """
    values = [fmean(_to_go(future, t) for future in listed) for t, listed in enumerate(futures)]
    for t, step in enumerate(episode.steps):
        ahead = step.reward + values[t + 1] if t + 1 < len(values) else _to_go(episode, t)
        repeats = [f for f in futures[t] if f.steps[t:] and f.steps[t].text == step.text]
        returns = [ahead if _result(f, t) == _result(episode, t) else _to_go(f, t) for f in repeats]
        yield fmean([ahead, *returns]) - values[t]


def _futures(
    points: Mapping[Hashable, Branch], rollouts: Rollouts, count: int
) -> dict[Hashable, list[Episode]]:
    """Play `count` scored rollouts from each point, trying again for those that fail."""
    futures: dict[Hashable, list[Episode]] = {key: [] for key in points}
    cause = None
    for attempt in range(ATTEMPTS):
        keys = [key for key, scored in futures.items() for _ in range(count - len(scored))]
        if not keys:
            break
        label = f"truth-retry-{attempt}" if attempt else "truth"
        played = rollouts.branch([points[key] for key in keys], label, keep=False)
        for key, future in zip(keys, played, strict=True):
            if future.score is None:
                cause = future.reason or "no outcome"
            else:
                futures[key].append(future)
    if (fewest := min(map(len, futures.values()))) < 2:
        raise InputError(f"only {fewest} rollouts from a state got a score: {cause}")
    if short := sum(len(scored) < count for scored in futures.values()):
        log.warning("%d states have fewer than %d scored rollouts: %s", short, count, cause)
    return futures


def _to_go(episode: Episode, t: int) -> float:
    return sum(step.reward for step in episode.steps[t:]) + (episode.outcome or 0.0)


def _result(episode: Episode, t: int) -> Hashable:
    """Return all that shows of where a step led."""
    step, ends = episode.steps[t], t + 1 == len(episode.steps)
    after = ("end", episode.outcome) if ends else episode.steps[t + 1].state
    return text_of(step.observation), step.reward, after


def _pasts(episode: Episode) -> Iterator[Hashable]:
    def extended(past: int, turn: tuple[int, Step]) -> int:
        return hash((past, turn[1].text, _result(episode, turn[0])))

    start = hash((episode.group, text_of(episode.messages), episode.steps[0].state))
    return accumulate(enumerate(episode.steps[:-1]), extended, initial=start)
