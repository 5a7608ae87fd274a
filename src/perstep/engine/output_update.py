"""An update of the output layer alone, which one conversation can own.

The update is a matrix U: the output layer reads h + U h for the last
hidden state h. The model's weights are never written, so there is nothing to undo.
"""

import math
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from perstep.engine.logits import Logits, select
from perstep.engine.network import Network
from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scorer

CERTAIN = -1e-5  # above this log-prob, 1 - p is mostly rounding


class UpdatedNetwork(Network):
    """A view of a network, whose output layer reads h + U h. The two share all weights."""

    def __init__(self, network: Network, update: Tensor) -> None:
        vars(self).update(vars(network))
        self._plain, self._update = network, update

    @cached_property
    def fuses_sampling(self) -> bool:
        return self._plain.fuses_sampling

    @cached_property
    def fuses_scoring(self) -> bool:
        return self._plain.fuses_scoring

    def head(self, hidden: Tensor) -> Logits:
        def logits(slots: list[int], columns: list[int] | None) -> Tensor:
            read = self._plain.head(self._shifted(select(hidden, slots)))
            return read(list(range(len(slots))), columns)

        return logits

    def flat(self, rows: Sequence[Sequence[int]], keep: Sequence[int], **kwargs: Any) -> Any:
        layer = self._stock.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, given: self._shifted(*given)):
            return self._plain.flat(rows, keep, **kwargs)

    def _shifted(self, hidden: Tensor) -> Tensor:
        exact = hidden.detach().float()
        return (exact + exact @ self._update.T).to(hidden.dtype)


@torch.enable_grad()
def updated_matrix(
    network: Network, update: Tensor | None, reply: ScoreRequest, shift: float
) -> Tensor | None:
    """Return U after one step towards p' = p e^s / (1 - p + p e^s), for a reply of probability p.

    That target adds s = reward / beta to the reply's log-odds. The smallest change that does so to
    first order is s g / |g|^2, with g = grad log p / (1 - p). A certain reply has none: None.
    """
    width = network.value_head.moments.shape[1]
    start = torch.zeros(width, width, device=network.device) if update is None else update
    leaf = start.detach().requires_grad_()
    scores = next(
        Scorer(UpdatedNetwork(network, leaf), sys.maxsize, checkpointing=False).packs([reply]), None
    )
    if scores is None or (logprob := scores.logprobs.sum()) > CERTAIN:
        return None
    [gradient] = torch.autograd.grad(logprob, leaf)
    return start - shift * math.expm1(logprob.item()) * gradient / gradient.square().sum()
