"""Episodes as columns, with one row a step."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from perstep.episode import Episode, text_of

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Pool: TypeAlias = NDArray[np.intp]
"""A number for each row. Rows with the same number are compared."""


class Batch:
    """The steps that can be given credit, in order: those of scored episodes, less any copies."""

    def __init__(self, episodes: Iterable[Episode]) -> None:
        self.episodes = [e for e in episodes if e.score is not None and e.own_steps]
        self.steps = [step for episode in self.episodes for step in episode.own_steps]
        lengths = np.array([len(episode.own_steps) for episode in self.episodes], dtype=np.intp)
        self.episode: Pool = np.repeat(np.arange(len(lengths)), lengths)
        self.last: Flags = np.diff(self.episode, append=-1) != 0
        self.first: Flags = np.diff(self.episode, prepend=-1) != 0

    def __len__(self) -> int:
        return len(self.steps)

    @cached_property
    def reward(self) -> Floats:
        """Each step's reward, with the outcome added to the last."""
        reward = np.array([step.reward for step in self.steps], dtype=np.float64)
        reward[self.last] += np.array([e.outcome for e in self.episodes], dtype=np.float64)
        return reward

    @cached_property
    def score(self) -> Floats:
        """The return of each step's whole episode."""
        return np.array([e.score for e in self.episodes], dtype=np.float64)[self.episode]

    @cached_property
    def group(self) -> Pool:
        """Steps of one group and one agent. An episode with no group is alone."""
        groups = [i if e.group is None else e.group for i, e in enumerate(self.episodes)]
        return _number((groups[i], s.agent) for i, s in zip(self.episode, self.steps, strict=True))

    @cached_property
    def state_keys(self) -> list[Hashable]:
        """The state in which each action was chosen."""
        return [key for e in self.episodes for key in list(_states(e))[e.shared :]]

    @cached_property
    def state(self) -> Pool:
        """Steps of one group and one agent that were taken in one state."""
        return self.pool(self.state_keys)

    def pool(self, keys: Iterable[Hashable]) -> Pool:
        """Split each group further, by a key for each step."""
        return _number(zip(self.group.tolist(), keys, strict=True))

    def once(self, pool: Pool) -> Flags:
        """Mark each episode's first step in each pool, so that a long episode counts once."""
        marks = np.zeros(len(self), dtype=np.bool_)
        marks[np.unique(pool * len(self.episodes) + self.episode, return_index=True)[1]] = True
        return marks

    def visitors(self, pool: Pool) -> NDArray[np.intp]:
        """Count, for each step, the episodes that have a step in its pool."""
        return np.bincount(pool[self.once(pool)])[pool]


def _number(keys: Iterable[Hashable]) -> Pool:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.intp)


def _states(episode: Episode) -> Iterator[Hashable]:
    """Yield each step's `state`, or else the observation before it.

    Silence is no state to share: a step that follows none is matched with no other.
    """
    seen: Hashable = text_of([m for m in episode.messages if m.get("role") != "system"])
    for step in episode.steps:
        yield seen if step.state is None else step.state
        seen = text_of(step.observation) or object()
