"""The tokens of a batch that a loss is taken over, as columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, groupby
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from perstep.core.episode import Episode, Step, Tokens
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.trainer.objectives.formulas import Aggregation, aggregation

Unit: TypeAlias = Literal["token", "turn", "sequence"]


class _Learned(NamedTuple):
    step: Step
    tokens: Tokens
    episode: int
    turn: int


def request(tokens: Tokens) -> ScoreRequest:
    """Return the request that scores an action under the distribution that it was drawn from."""
    return ScoreRequest.of(*tokens.keyed(), tokens.allowed, tokens.temperature)


class LossMask:
    """The tokens to learn from: those that the model chose, in steps that have credit.

    Steps that `scored` rejects are those whose loss is known to be 0. They are never computed, but
    still count in the means over the batch.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        engine: Engine,
        agg: Aggregation = "token-mean",
        scale: float | None = None,
        ask: Callable[[Tokens], ScoreRequest] = request,
        scored: Callable[[Episode, Step], bool] = lambda episode, step: True,
    ) -> None:
        steps = list(_learned(episodes))
        requests = [ask(learned.tokens) for learned in steps]
        self._device = engine.network.device
        self._rows = [
            (learned, i)
            for learned, asked in zip(steps, requests, strict=True)
            for i in asked.decisions()
        ]
        weights, self._divisor = aggregation(self.units("sequence"), agg, scale)
        is_kept = [scored(episodes[learned.episode], learned.step) for learned in steps]
        kept = {id(learned) for learned in compress(steps, is_kept)}
        places = [place for place, (row, _) in enumerate(self._rows) if id(row) in kept]
        self.requests = list(compress(requests, is_kept))
        self._rows, self._weights = [self._rows[place] for place in places], weights[places]

    def column(self, value: Callable[[Step, Tokens, int], float]) -> Tensor:
        """Return a value for each decision, from its step and its place in the action."""
        values = [float(value(row.step, row.tokens, i)) for row, i in self._rows]
        return torch.tensor(values, device=self._device)

    def units(self, unit: Unit) -> Tensor:
        """Number the tokens, turns or episodes that have decisions, and give each row's."""
        keys = {
            "token": range(len(self._rows)),
            "turn": (row.turn for row, _ in self._rows),
            "sequence": (row.episode for row, _ in self._rows),
        }
        return torch.tensor(_numbered(keys[unit]), dtype=torch.long, device=self._device)

    def spans_steps(self, unit: Unit) -> bool:
        """Say whether any such unit has several steps, which different packs may then hold."""
        steps = sum(bool(asked.decisions()) for asked in self.requests)
        return len(self.units(unit).unique()) < steps

    def share(self, values: Tensor) -> Tensor:
        """Return one pack's part of the mean over the decisions that are scored."""
        return values.sum() / max(1, len(self._rows))

    def aggregate(self, values: Tensor, places: Tensor) -> Tensor:
        """Return one pack's part of the batch's loss under `agg`."""
        return (values * self._weights[places]).sum() / self._divisor


def _learned(episodes: Sequence[Episode]) -> Iterator[_Learned]:
    turn = 0
    for number, episode in enumerate(episodes):
        for index, step in enumerate(episode.own_steps):
            turn += not (index and step.continues)
            if step.train and step.tokens and step.advantage is not None:
                yield _Learned(step, step.tokens, number, turn)


def _numbered(keys: Iterable[int]) -> list[int]:
    return [number for number, (_, run) in enumerate(groupby(keys)) for _ in run]
