"""Losses over whole steps, episodes or pairs, whose gradient does not depend on the packing."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from perstep.engine.core import Engine
from perstep.engine.scoring import Request, Scores
from perstep.learn.objectives import Loss

Measured: TypeAlias = tuple[Tensor, dict[str, Tensor]]


class Whole:
    """Any loss L of all the batch's scores x, as a share for each pack.

    Where x lies in several packs, a pass without gradient finds g = dL/dx first. A pack's share
    then has the gradient of Σ g x over its own scores, and these add up to that of L.
    """

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        column: Literal["logprobs", "values"],
        loss: Callable[[Tensor], Measured],
    ) -> None:
        self._requests, self._column, self._loss = list(requests), column, loss
        self._score = getattr(engine.scorer, column)
        self._size = sum(len(request.decisions()) for request in requests)
        self._known: tuple[Tensor, Measured] | None = None

    def loss(self) -> Loss:
        return Loss(self._requests, self._share, self._moved)

    def _share(self, scores: Scores) -> Measured:
        x: Tensor = getattr(scores, self._column)
        if not len(x):
            return x.sum(), {}
        if len(x) == self._size:
            return self._loss(x.index_select(0, scores.places.argsort()))
        slope, (loss, metrics) = self._known = self._known or self._ahead()
        part = len(x) / self._size
        share = part * loss.detach() + (slope[scores.places] * (x - x.detach())).sum()
        return share, {name: part * value.detach() for name, value in metrics.items()}

    def _ahead(self) -> tuple[Tensor, Measured]:
        x = self._score(self._requests).requires_grad_()
        with torch.enable_grad():
            measured = self._loss(x)
        return torch.autograd.grad(measured[0], x)[0], measured

    def _moved(self) -> None:
        self._known = None


def sums(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the sum of each run of x, added up in the same order on any device."""
    return torch.stack([run.sum() for run in x.split(list(sizes))])
