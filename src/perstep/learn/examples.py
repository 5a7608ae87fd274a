"""Episodes and pairs as the ids that a loss is taken over."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from perstep.engine.core import Engine
from perstep.episode import Episode, Tokens
from perstep.judges.learned.outputs import Inputs
from perstep.learn.labels import Level, episode_pairs, step_pairs
from perstep.learn.objectives import Loss
from perstep.steps import Names


class Examples:
    """A list of units, each some steps that get one number: an episode, or one side of a pair."""

    def __init__(self, engine: Engine) -> None:
        self.inputs, self._device = Inputs(engine), engine.network.device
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

    def add_pairs(
        self, episodes: Sequence[Episode], level: Level, labels: Names
    ) -> tuple[Tensor, Tensor]:
        """Add every pair that has both its sides, and return the better and the worse units."""
        pairs: list[Sequence[int | None]]
        if level == "step":
            sides = map(self.inputs.of_pair, step_pairs(episodes, labels))
            pairs = [[self.add([side]) for side in both] for both in sides if both]
        else:
            pairs = [list(map(self.add_episode, both)) for both in episode_pairs(episodes)]
        whole = [pair for pair in pairs if None not in pair]
        if not whole:
            self.units.clear()
        better, worse = torch.tensor(whole, dtype=torch.long, device=self._device).view(-1, 2).T
        return better, worse

    def column(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float32, device=self._device)

    def counted(self, loss: Loss, examples: int) -> Loss:
        """Return the loss with the counts of what it learns from, and of what did not fit."""
        self.inputs.warn()
        return loss._replace(counts={"examples": examples, **self.inputs.counts})
