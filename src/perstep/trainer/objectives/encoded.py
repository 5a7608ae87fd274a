"""Episodes and pairs as the ids that a loss is taken over."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from perstep.core.data import Data, PreferencePair
from perstep.core.decision import Decision, decisions
from perstep.core.episode import Episode, Tokens
from perstep.core.steps import Names
from perstep.engine.core import Engine
from perstep.models.reward_inputs import ModelInputs, privilege
from perstep.trainer.objectives.base import Loss
from perstep.trainer.objectives.batch_loss import sums
from perstep.transforms.labels import Level, episode_pairs, step_pairs


class Pairs(NamedTuple):
    """The numbers of each pair's two units, and the chance that it is the wrong way round."""

    better: Tensor
    worse: Tensor
    doubt: Tensor


class EncodedBatch:
    """A list of units, each some steps that get one number: an episode, or one side of a pair."""

    def __init__(self, engine: Engine) -> None:
        self.inputs, self._device = _inputs(engine), engine.network.device
        self._readout = engine.readout
        self.units: list[list[Tokens]] = []
        self._numbers: dict[int, int | None] = {}

    @property
    def steps(self) -> list[Tokens]:
        return [tokens for unit in self.units for tokens in unit]

    @property
    def step_counts(self) -> list[int]:
        return list(map(len, self.units))

    @property
    def token_counts(self) -> list[int]:
        return [sum(len(tokens.action) for tokens in unit) for unit in self.units]

    def add(self, steps: Iterable[Tokens]) -> int:
        """Add a unit, and return its number."""
        self.units.append(list(steps))
        return len(self.units) - 1

    def add_episode(self, episode: Episode) -> int | None:
        """Add an episode once, and return its number, or None if a step of it is too long."""
        if id(episode) not in self._numbers:
            encoded = zip(episode.steps, self.inputs.of_steps(episode), strict=True)
            steps = [tokens for step, tokens in encoded if step.train]
            is_whole = steps and None not in steps
            self._numbers[id(episode)] = self.add(filter(None, steps)) if is_whole else None
        return self._numbers[id(episode)]

    def add_sides(self, pair: PreferencePair) -> list[int | None]:
        """Add a pair's two sides. Those that are one step after one prompt share their context."""
        first, second = (
            [d for d in decisions(side) if d.step.train] for side in (pair.chosen, pair.rejected)
        )
        if len(first) == len(second) == 1 and _asks(first[0]) == _asks(second[0]):
            both = self.inputs.sides([*first, *second], privilege(pair.chosen, self._readout))
            return [self.add([side]) for side in both] or [None]
        return [self.add_episode(pair.chosen), self.add_episode(pair.rejected)]

    def add_pairs(self, data: Data, level: Level, labels: Names) -> Pairs:
        """Add the batch's pairs and those of `level`, if they have both their sides."""
        found = [(self.add_sides(pair), pair.label_smoothing) for pair in data.pairs]
        if level == "step":
            sides = map(self.inputs.of_pair, step_pairs(data.episodes, labels))
            found += [([self.add([side]) for side in both], 0.0) for both in sides if both]
        elif level == "episode":
            found += [
                (list(map(self.add_episode, both)), 0.0) for both in episode_pairs(data.episodes)
            ]
        return self.as_pairs(found)

    def as_pairs(self, found: Sequence[tuple[Sequence[int | None], float]]) -> Pairs:
        """Return as columns those of some units and doubts that have both their sides."""
        whole = [(pair, doubt) for pair, doubt in found if None not in pair]
        if not whole:
            self.units.clear()
        units = torch.tensor([pair for pair, _ in whole], dtype=torch.long, device=self._device)
        better, worse = units.view(-1, 2).T
        return Pairs(better, worse, self.column(doubt for _, doubt in whole))

    def clusters(self, pairs: Pairs | None = None) -> list[int]:
        """Number each step by its unit, or alike for all the units that pairs link."""
        linked = DisjointSet(range(len(self.units)))
        for both in zip(pairs.better.tolist(), pairs.worse.tolist(), strict=True) if pairs else ():
            linked.merge(*both)
        return [linked[number] for number, unit in enumerate(self.units) for _ in unit]

    def sums(self, of_tokens: Tensor) -> Tensor:
        """Return each unit's sum of a value for every token."""
        return sums(of_tokens, self.token_counts)

    def column(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float32, device=self._device)

    def counted(self, loss: Loss, examples: int) -> Loss:
        """Return the loss with the counts of what it learns from, and of what did not fit."""
        self.inputs.warn()
        return loss._replace(counts={"examples": examples, **self.inputs.counts})


def _inputs(engine: Any) -> ModelInputs:
    if engine.has_words:
        return ModelInputs(engine)
    from perstep.models.diffusion import Latents

    return cast("ModelInputs", Latents(engine))


def _asks(decision: Decision) -> tuple[object, ...]:
    return decision.prompt, decision.tools, decision.opening
