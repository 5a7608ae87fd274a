"""Losses over whole steps, episodes or pairs, whose gradient does not depend on the packing."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scores
from perstep.trainer.objectives.base import Loss, Measured


class BatchLoss:
    """Any loss L of all the batch's scores x, as a share for each pack.

    A pack's share has the gradient of Σ g x over its own scores, with g = dL/dx, and these add up
    to that of L. What g needs from later packs is scored ahead, without gradient. If L is a sum
    over `clusters` of requests, such as pairs, that is only the rest of a cluster that was cut.
    """

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[ScoreRequest],
        column: Literal["logprobs", "values"],
        loss: Callable[[Tensor], Measured],
        clusters: Sequence[int] | None = None,
    ) -> None:
        self._requests, self._column, self._loss = list(requests), column, loss
        self._score = getattr(engine.scorer, column)
        sizes = [len(request.decisions()) for request in requests]
        whose = torch.tensor([clusters or [0] * len(sizes), range(len(sizes))], dtype=torch.long)
        self._clusters, self._owners = whose.repeat_interleave(torch.tensor(sizes).long(), 1)
        self._moved()

    def loss(self) -> Loss:
        return Loss(self._requests, self._share, self._moved, restarted=self._moved)

    def _share(self, scores: Scores) -> Measured:
        x: Tensor = getattr(scores, self._column)
        if not len(x):
            return x.sum(), {}
        if len(x) == len(self._known):
            return self._loss(x.index_select(0, scores.places.argsort()))
        known = self._completed(scores.places.cpu(), x.detach()).requires_grad_()
        with torch.enable_grad():
            loss, metrics = self._loss(known)
        share = (torch.autograd.grad(loss, known)[0][scores.places] * (x - x.detach())).sum()
        self._shared += len(x)
        if self._shared % len(known):  # the value is told once, when all of x is known
            return share, {}
        return share + loss.detach(), {name: value.detach() for name, value in metrics.items()}

    def _completed(self, places: Tensor, x: Tensor) -> Tensor:
        """Return all the scores of the clusters that a pack touches. The others may be 0."""
        self._known[places] = x.cpu().double()
        lacking = self._known.isnan() & torch.isin(self._clusters, self._clusters[places])
        if len(owners := self._owners[lacking].unique()):
            ahead = self._score([self._requests[n] for n in owners.tolist()])
            self._known[torch.isin(self._owners, owners)] = ahead.cpu().double()
        return self._known.nan_to_num().to(x)

    def _moved(self) -> None:
        self._known = torch.full(self._owners.shape, torch.nan, dtype=torch.float64)
        self._shared = 0


def sums(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the sum of each run of x, added up in the same order on any device."""
    return torch.stack([run.sum() for run in x.split(list(sizes))])
