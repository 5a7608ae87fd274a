"""Episodes as columns, with one row a step."""

from collections.abc import Hashable, Iterable
from copy import copy
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from perstep.core.arrays import Flags, Floats
from perstep.core.episode import Episode, Step
from perstep.core.errors import log
from perstep.core.paths import paths
from perstep.credit import states
from perstep.credit.clusters import by_text
from perstep.credit.states import StateKey

Pool: TypeAlias = NDArray[np.intp]
"""A number for each row. Rows with the same number are compared."""


class Batch:
    """The steps that can be given credit, in order: those of scored episodes, less any copies."""

    def __init__(self, episodes: Iterable[Episode], *, needs_outcome: bool = True) -> None:
        self._log = list(episodes)
        self._arrange(
            [e for e in self._log if e.own_steps and is_scored(e, needs_outcome)], copies=False
        )

    def _arrange(self, episodes: list[Episode], copies: bool) -> None:
        self.episodes, self._copies = episodes, copies
        rows = self.paths if copies else [episode.own_steps for episode in episodes]
        self.steps = [step for row in rows for step in row]
        lengths = np.array([len(row) for row in rows], dtype=np.intp)
        self.episode: Pool = np.repeat(np.arange(len(lengths)), lengths)
        self.last: Flags = np.diff(self.episode, append=-1) != 0
        self.first: Flags = np.diff(self.episode, prepend=-1) != 0
        self.rekeyed: Batch | None = None  # so that a report can be of the states in use

    def __len__(self) -> int:
        return len(self.steps)

    def where(self, has: Flags, what: str) -> "Batch":
        """Return the batch of the episodes whose every row `has` it, and count the others."""
        lacking = set(self.episode[~has].tolist())
        if not lacking:
            return self
        log.warning("%d episodes lack %s, and so get no advantages.", len(lacking), what)
        kept = [episode for i, episode in enumerate(self.episodes) if i not in lacking]
        return self._view(kept, self._copies)

    def whole(self) -> "Batch":
        """Return the batch with rows for copied steps too, for what depends on a whole episode."""
        return self if self._copies else self._view(self.episodes, copies=True)

    def keyed(self, state_key: StateKey, similarity: float = 1.0) -> "Batch":
        """Return the batch with its states told apart by `state_key`; see `states.keys`.

        With a `similarity` below 1, keys whose text is that alike are then merged.
        """
        if state_key is None and similarity == 1:
            return self
        self.rekeyed = keyed = self._view(self.episodes, self._copies)
        keyed.state_keys = keyed._keys(state_key)
        if similarity < 1:
            keyed.state_keys = by_text(keyed.state_keys, keyed.group.tolist(), similarity)
        return keyed

    def less(self, paid: Floats) -> "Batch":
        """Return the batch with something taken off each reward. `paid` is by row of `whole`."""
        whole, rest = self.whole(), copy(self)
        rest.reward = self.reward - (paid if self._copies else paid[whole.own])
        rest.score = self.score - np.bincount(whole.episode, paid)[self.episode]
        return rest

    def _view(self, episodes: list[Episode], copies: bool) -> "Batch":
        view = Batch(())
        view._log = self._log
        view._arrange(episodes, copies)
        return view

    @cached_property
    def paths(self) -> list[list[Step]]:
        """Each episode's steps from its start, with the originals in place of copies."""
        return paths(self.episodes, self._log)

    @cached_property
    def length(self) -> Floats:
        """The number of steps in each step's whole episode."""
        return self.spread(len(e.steps) for e in self.episodes)

    @cached_property
    def turn(self) -> NDArray[np.intp]:
        """Each step's index in its whole episode."""
        left = np.flatnonzero(self.last)[self.episode] - np.arange(len(self))
        return self.length.astype(np.intp) - 1 - left

    @cached_property
    def own(self) -> Flags:
        """Mark the rows that are not copies: all of them, unless the batch is `whole`."""
        return self.turn >= self.spread(e.shared for e in self.episodes)

    @cached_property
    def outcome(self) -> Floats:
        """The outcome of each step's episode; 0 if it has none and the estimator needs none."""
        return self.spread(e.outcome or 0.0 for e in self.episodes)

    @cached_property
    def reward(self) -> Floats:
        """Each step's reward, with the outcome added to the last."""
        return np.array([s.reward for s in self.steps], dtype=np.float64) + self.last * self.outcome

    @cached_property
    def score(self) -> Floats:
        """The return of each step's whole episode."""
        return self.spread(e.score or 0.0 for e in self.episodes)

    @cached_property
    def success(self) -> Flags:
        """Whether each step's episode succeeded."""
        return self.spread(bool(e.success) for e in self.episodes) > 0

    @cached_property
    def agent(self) -> Pool:
        """Steps of one agent, whatever their group."""
        return number(step.agent for step in self.steps)

    @cached_property
    def group(self) -> Pool:
        """Steps of one group and one agent. An episode with no group is alone."""
        groups = [i if e.group is None else e.group for i, e in enumerate(self.episodes)]
        return number((groups[i], s.agent) for i, s in zip(self.episode, self.steps, strict=True))

    @cached_property
    def has_peer(self) -> Flags:
        """Mark the steps whose group has another episode."""
        return self.visitors(self.group) > 1

    @cached_property
    def same_turn(self) -> Pool:
        """Steps of one group and one agent that have one index."""
        return self.pool(self.turn.tolist())

    @cached_property
    def state_keys(self) -> list[Hashable]:
        """The state in which each action was chosen."""
        return self._keys(None)

    def _keys(self, state_key: StateKey) -> list[Hashable]:
        rows = zip(self.episode.tolist(), self.turn.tolist(), strict=True)
        return states.keys(state_key, self.episodes, rows, self.group.tolist())

    @cached_property
    def state(self) -> Pool:
        """Steps of one group and one agent that were taken in one state."""
        return self.pool(self.state_keys)

    def pool(self, keys: Iterable[Hashable]) -> Pool:
        """Split each group further, by a key for each step."""
        return number(zip(self.group.tolist(), keys, strict=True))

    def spread(self, numbers: Iterable[float]) -> Floats:
        """Give each step its episode's number."""
        return np.fromiter(numbers, dtype=np.float64)[self.episode]

    def once(self, pool: Pool) -> Flags:
        """Mark each episode's first step in each pool, so that a long episode counts once."""
        marks = np.zeros(len(self), dtype=np.bool_)
        marks[np.unique(pool * len(self.episodes) + self.episode, return_index=True)[1]] = True
        return marks

    def visitors(self, pool: Pool) -> NDArray[np.intp]:
        """Count, for each step, the episodes that have a step in its pool."""
        return np.bincount(pool[self.once(pool)])[pool]


def is_scored(episode: Episode, needs_outcome: bool) -> bool:
    """Say whether an episode can enter a baseline."""
    return episode.status != "failed" and (episode.outcome is not None or not needs_outcome)


def number(keys: Iterable[Hashable]) -> Pool:
    """Return the pools of equal keys."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.intp)
