"""Attention over a whole tree in one kernel, for learning on CUDA.

Laid out depth first, a token's descendants are the slots that follow it, up to an end. So the mask
is two comparisons, and flex attention skips every tile that it leaves empty.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from perstep.engine.tree import Run, Tree

LEAST = 512  # tokens; a smaller tree is a few calls anyway


class Flex:
    """One tree's mask. All layers share it."""

    def __init__(self, ends: Tensor, depths: Tensor, queries: Tensor) -> None:
        self._ends, self._depths, self._queries = ends, depths, queries
        self._masks: dict[int | None, BlockMask] = {}

    @classmethod
    def of(cls, tree: Tree, runs: Sequence[Run], device: torch.device) -> Self | None:
        """Return the mask of these runs over all slots so far. They must lie depth first."""
        size = runs[-1].path[-1] + 1
        ends, depths = np.zeros(size, dtype=np.int64), np.array(tree.depths[:size])
        for run in runs:
            ends[run.path] = run.path[-1] + 1
        if (ends - np.arange(size)).sum() != (depths + 1).sum():  # both count the pairs that see
            return None
        queries = np.arange(size - sum(run.new for run in runs), size)
        return cls(*(torch.as_tensor(x, device=device) for x in (ends, depths, queries)))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """From (1, heads, tokens, dim) to (1, tokens, heads, dim)."""
        q, k, mask = q.to(v.dtype), k.to(v.dtype), self._mask(window)
        return _kernel()(q, k, v, block_mask=mask, scale=scale, enable_gqa=True).transpose(1, 2)

    def _mask(self, window: int | None) -> BlockMask:
        if window not in self._masks:
            ends, depths, queries = self._ends, self._depths, self._queries
            beyond = depths + (window or len(ends))

            def sees(batch: Any, head: Any, row: Tensor, key: Tensor) -> Tensor:
                query = queries[row]
                return (key <= query) & (query < ends[key]) & (depths[query] < beyond[key])

            shape = len(queries), len(ends)
            self._masks[window] = create_block_mask(sees, None, None, *shape, ends.device)
        return self._masks[window]


@cache
def _kernel() -> Callable[..., Tensor]:
    return torch.compile(flex_attention, dynamic=True)
