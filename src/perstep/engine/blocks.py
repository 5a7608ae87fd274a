"""Attention a block of queries at a time, against only the keys on their own paths.

So the cost is that of the branches, not the square of the row. It needs no compiler, which makes it
the path of CPUs and MPS, and the reference for flex attention.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from perstep.engine import causal
from perstep.engine.layout import Layout, Scoring

LONGEST_RUN = 256  # longer runs are cut, which bounds a block's mask and its wasted upper triangle
BLOCK_TOKENS = 128  # short runs share a call, up to this many queries
BLOCK_RUNS = 16  # and this many paths
SLACK = 1.25  # masking this many times the keys beats copying them


class Block(NamedTuple):
    """Consecutive queries. Without a `mask` they are the end of the one path that `keys` are."""

    size: int
    keys: slice | Tensor
    mask: Tensor | None

    def take(self, states: Tensor) -> Tensor:
        if isinstance(self.keys, slice):
            return states[:, self.keys]
        return states.index_select(1, self.keys)


def attend(layout: Layout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """From (heads, tokens, dim) to (tokens, heads, dim)."""
    is_plain = scoring.softcap is None and scoring.sinks is None
    has_causal = is_plain and query.is_cpu and causal.is_available()
    blocks = layout.shared(_blocks, scoring.window, query.dtype, has_causal)
    grouped = query.unflatten(0, (len(key), -1))  # (key heads, group, tokens, dim)
    outputs, lack = [], key.shape[-1] - value.shape[-1]
    for block, q in zip(blocks, grouped.split([block.size for block in blocks], 2), strict=True):
        k, v = block.take(key), block.take(value)
        if lack > 0:  # latent attention has narrower values, which the fused kernels do not take
            v = pad(v, (0, lack))
        k, v = (x.unsqueeze(1).expand(-1, q.shape[1], -1, -1) for x in (k, v))
        if block.mask is None:
            output = causal.attend(q, k, v, scoring.scale)
        elif is_plain:
            output = scaled_dot_product_attention(q, k, v, block.mask, scale=scoring.scale)
        else:
            output = _explicit(q @ k.mT, v, block.mask, scoring)
        outputs.append(output.permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)[..., : value.shape[-1]]


def _blocks(layout: Layout, window: int, dtype: torch.dtype, has_causal: bool) -> list[Block]:
    device, sees, blocks = layout.positions.device, layout.sees(window), []
    has_causal = has_causal and layout.slots <= window
    for start, stop in _spans(layout, cuts=not has_causal):
        slots = layout.keys(start, stop)
        is_chain = has_causal and stop - start > BLOCK_TOKENS
        low, high = int(slots.min()), int(slots.max()) + 1
        is_dense = (np.diff(slots) == 1).all() if is_chain else high - low < SLACK * len(slots)
        index = torch.as_tensor(np.arange(low, high) if is_dense else slots, device=device)
        mask = None
        if not is_chain:
            seen = sees(torch.arange(start, stop, device=device)[:, None], index)
            mask = torch.where(seen, 0.0, -torch.inf).to(dtype)
        blocks.append(Block(stop - start, slice(low, high) if is_dense else index, mask))
    return blocks


def _spans(layout: Layout, cuts: bool) -> Iterator[tuple[int, int]]:
    """Gather short runs into blocks, and cut long ones if they will need a mask."""
    start = stop = count = 0
    for run in layout.runs:
        step = LONGEST_RUN if cuts else run
        for size in (min(step, run - done) for done in range(0, run, step)):
            if count and (count == BLOCK_RUNS or stop + size - start > BLOCK_TOKENS):
                yield start, stop
                start, count = stop, 0
            stop, count = stop + size, count + 1
    yield start, stop


def _explicit(products: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Attend with what the fused kernel lacks: capped scores and sinks."""
    scores = products * scoring.scale
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = (scores + mask).float()
    if scoring.sinks is not None:
        column = scoring.sinks.view(*scores.shape[:2], 1, 1).expand(-1, -1, scores.shape[2], 1)
        scores = torch.cat([scores, column], -1)
    return scores.softmax(-1)[..., : value.shape[2]].to(value.dtype) @ value
