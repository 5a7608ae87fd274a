"""Decoding with the stock model's cache, on rows that are padded on the left."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from perstep.engine import support
from perstep.engine.network import Network


@dataclass(eq=False)
class Batch:
    """Rows that started together, and the logits that follow each. Equal rows need no `mask`."""

    network: Network
    cache: Any
    mask: Tensor | None
    logits: Tensor

    @classmethod
    def start(cls, network: Network, rows: Sequence[Sequence[int]]) -> "Batch":
        width, mask = max(map(len, rows)), None
        if any(len(row) < width for row in rows):
            gaps = torch.tensor([[width - len(row)] for row in rows], device=network.device)
            mask = (torch.arange(width, device=network.device) >= gaps).long()
        rows = [[*[0] * (width - len(row)), *row] for row in rows]
        output = network.flat(rows, [width - 1], use_cache=True, **_masked(mask, width))
        return cls(network, output.get("cache"), mask, output.logits[:, 0])

    def extend(self, places: list[int], tokens: Sequence[int]) -> None:
        """Go on with the rows at these places, in this order, each by one token."""
        if places != list(range(len(self.logits))):
            index = torch.tensor(places, device=self.network.device)
            self.cache.reorder_cache(index)
            self.mask = None if self.mask is None else self.mask[index]
        if self.mask is not None:
            self.mask = pad(self.mask, (0, 1), value=1)
        rows, given = [[token] for token in tokens], _masked(self.mask, 1)
        output = self.network.flat(rows, [0], cache=self.cache, use_cache=True, **given)
        self.logits = output.logits[:, 0]


def padded_length(network: Network) -> int:
    """Return the length up to which rows may be padded. It is 0 if a trial disagrees."""
    try:
        batch = Batch.start(network, [(3, 4, 5), (6, 7)])
        if batch.cache is None:
            return 0
        batch.extend([0, 1], [8, 9])
    except (AttributeError, TypeError, ValueError):  # it takes no mask, or no positions
        return 0
    expected = network.flat([(6, 7, 9)], [2], use_cache=False).logits[0, 0]
    return support.padded_length(network.config) if network.agree(batch.logits[1], expected) else 0


def _masked(mask: Tensor | None, new: int) -> dict[str, Tensor]:
    if mask is None:
        return {}
    return {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -new:]}
