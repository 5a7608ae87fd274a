"""What passes from stage to stage: episodes, SFT examples and preference pairs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.core.grouping import task_name

POLICY = "policy"
"""The name of the model that plays. A recipe names any others under `[models]`."""


@dataclass(frozen=True)
class SFTExample:
    """Steps to imitate. Those with `train = False`, or with a weight of 0, are only context.

    Attributes:
        weights: One for all the steps, or one for each.
        model: The recipe's model that learns from it. By default, the policy.
        made_by: The stage that made it, which fills this in.
    """

    episode: Episode
    weights: float | Sequence[float] = 1.0
    model: str | None = None
    made_by: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.weights, Sequence) and len(self.weights) != len(self.episode.steps):
            raise InputError(f"{len(self.weights)} weights for {len(self.episode.steps)} steps")
        for weight in self.weights if isinstance(self.weights, Sequence) else [self.weights]:
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise InputError(
                    f"a weight to imitate must be a number of 0 or more, not {weight!r:.60}"
                )

    @property
    def step_weights(self) -> list[float]:
        """The weight of each step. It is 0 for context, and for a branch's copies of its parent."""
        steps, given = self.episode.steps, self.weights
        each = given if isinstance(given, Sequence) else [given] * len(steps)
        return [
            weight if step.train and place >= self.episode.shared else 0.0
            for place, (step, weight) in enumerate(zip(steps, each, strict=True))
        ]


@dataclass(frozen=True)
class PreferencePair:
    """A better and a worse episode. Their steps with `train = False` are only context.

    Attributes:
        label_smoothing: The chance that the two are the wrong way round.
        margin: By how much the chosen side should lead, for an objective that regresses on that.
        model: The recipe's model that learns from it. By default, the policy and reward models.
        made_by: The stage that made it, which fills this in.
    """

    chosen: Episode
    rejected: Episode
    label_smoothing: float = 0.0
    margin: float | None = None
    model: str | None = None
    made_by: str = ""


@dataclass(frozen=True)
class Data:
    """A batch. Each objective reads the kind that it learns from, so all kinds can share one."""

    episodes: list[Episode] = field(default_factory=list)
    examples: list[SFTExample] = field(default_factory=list)
    pairs: list[PreferencePair] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.episodes or self.examples or self.pairs)

    @classmethod
    def joined(cls, parts: Iterable["Data"]) -> Self:
        """Return several batches as one."""
        whole = cls()
        for part in parts:
            whole.episodes.extend(part.episodes)
            whole.examples.extend(part.examples)
            whole.pairs.extend(part.pairs)
        return whole

    def by_task(self) -> dict[str, "Data"]:
        """Return each task's share, in the order in which the tasks first come up."""
        tasks = defaultdict[str, Data](Data)
        for episode in self.episodes:
            tasks[task_name(episode)].episodes.append(episode)
        for example in self.examples:
            tasks[task_name(example.episode)].examples.append(example)
        for pair in self.pairs:
            tasks[task_name(pair.chosen)].pairs.append(pair)
        return dict(tasks)

    def with_episodes(self, episodes: list[Episode]) -> Self:
        """Return the batch with these episodes, less whatever was made from those that are gone.

        An example that is one of the episodes becomes its copy, and so follows any new mask.
        """
        if not (self.examples or self.pairs):
            return replace(self, episodes=episodes)
        copies = {_lineage(episode): episode for episode in episodes}
        own, names = set(map(id, self.episodes)), {episode.id for episode in episodes}
        gone = {episode.id for episode in self.episodes} - names - {None}
        examples = []
        for example in (e for e in self.examples if source_id(e.episode) not in gone):
            copy = copies.get(_lineage(example.episode)) if id(example.episode) in own else None
            examples.append(replace(example, episode=copy) if copy else example)
        if sum(e.id is None for e in episodes) < sum(e.id is None for e in self.episodes):
            log.warning(
                "Episodes with no id were dropped, but not the examples and pairs that were made "
                "of them: filter first, or give each episode an id."
            )
        pairs = [p for p in self.pairs if gone.isdisjoint(map(source_id, (p.chosen, p.rejected)))]
        return type(self)(episodes, examples, pairs)

    @property
    def has_new_text(self) -> bool:
        """Whether it has pairs, or examples other than its own episodes as they stand."""
        own = set(map(id, self.episodes))
        return bool(self.pairs) or any(id(example.episode) not in own for example in self.examples)


def source_id(episode: Episode) -> str | None:
    """Return an episode's id, or for an excerpt that of the episode which it was taken from."""
    return episode.parent.episode if episode.id is None and episode.parent else episode.id


def _lineage(episode: Episode) -> tuple[int, str | None, int]:
    """Return what an episode has in common with its copies alone. They share its `messages`."""
    return id(episode.messages), episode.id, len(episode.steps)
