"""Attention over a prefix tree: a token sees its ancestors and nothing else.

Queries are taken a block at a time, against only the keys on their own paths. So the cost is that
of the branches, not the square of the pack. The same code serves learning and cached sampling.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from perstep.core.errors import log
from perstep.engine import causal
from perstep.engine.flex import LEAST, Flex
from perstep.engine.tree import Run, Tree

NAME = "perstep_tree"
LONGEST_RUN = 256  # longer runs are cut, which bounds a block's mask and its wasted upper triangle
BLOCK_TOKENS = 128  # short runs share a call, up to this many queries
BLOCK_RUNS = 16  # and this many paths

HeadShape: TypeAlias = tuple[int, int, int]
Store: TypeAlias = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Saves a layer's new keys and values, and returns those of every slot."""


class Block:
    """Some consecutive runs, and the slots that they attend to."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        paths = [np.asarray(run.path) for run in runs]
        slots = np.unique(np.concatenate(paths))
        self._keys: slice | Tensor = torch.as_tensor(slots, device=device)
        is_chain = len(runs) == 1 and runs[0].new > BLOCK_TOKENS  # with just its path's keys
        self.is_causal = is_chain and _has_causal(device)  # so that it needs no mask
        slack = 1 if is_chain else 1.25  # masking a few other keys beats a copy
        if slots[-1] - slots[0] < slack * len(slots):
            self._keys = slice(int(slots[0]), int(slots[-1]) + 1)
            slots = np.arange(slots[0], slots[-1] + 1)
        self.size = sum(run.new for run in runs)
        self._width = len(slots)
        self._rows = [(r.new, slots.searchsorted(p)) for r, p in zip(runs, paths, strict=True)]
        self._masks: dict[int | None, Tensor] = {}

    def take(self, states: Tensor) -> Tensor:
        """Return this block's part of a layer's keys or values, (heads, slots, dim)."""
        if isinstance(self._keys, slice):
            return states[:, self._keys]
        return states.index_select(1, self._keys)

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return 0 where a query sees a key and -inf elsewhere. All layers share the result."""
        if window not in self._masks:
            mask = np.full((self.size, self._width), -np.inf, dtype=np.float32)
            row = 0
            for new, columns in self._rows:
                depths = np.arange(len(columns))
                distance = depths[-new:, None] - depths
                sees = (distance >= 0) & (distance < (window or len(depths)))
                mask[row : row + new, columns] = np.where(sees, 0, -np.inf)
                row += new
            self._masks[window] = torch.from_numpy(mask).to(like)
        return self._masks[window]


def lazy_blocks(
    runs: Sequence[Run], device: torch.device, config: Any
) -> Callable[[], list[Block]]:
    """Return what builds the blocks at its first call. All layers share them."""
    return cache(lambda: list(_blocks(runs, device, config)))


def _blocks(runs: Sequence[Run], device: torch.device, config: Any) -> Iterator[Block]:
    """Gather short runs into blocks, and cut long ones if they will need a mask."""
    group: list[Run] = []
    limits = (getattr(config, name, None) for name in ("sliding_window", "attn_logit_softcapping"))
    if any(limits) or not _has_causal(device):
        runs = [piece for whole in runs for piece in whole.split(LONGEST_RUN)]
    for run in runs:
        if group and (len(group) == BLOCK_RUNS or sum(r.new for r in [*group, run]) > BLOCK_TOKENS):
            yield Block(group, device)
            group = []
        group.append(run)
    yield Block(group, device)


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_blocks: Callable[[], Sequence[Block]],
    tree_store: Store | None,
    tree_flex: Flex | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend, with the signature that `transformers` calls. The batch is one packed row.

    `tree_blocks` is called only by a layer that flex attention does not serve.
    """
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    key, value = key.squeeze(0), value.squeeze(0)
    if tree_store:
        key, value = tree_store(module, key, value)
    if tree_flex and softcap is None and s_aux is None:
        return tree_flex(query, key[None], value[None], scale, sliding_window), None
    grouped = query.squeeze(0).unflatten(0, (len(key), -1))  # (key heads, group, tokens, dim)
    parts, outputs = tree_blocks(), []
    for block, q in zip(parts, grouped.split([part.size for part in parts], 2), strict=True):
        k, v = (block.take(x).unsqueeze(1).expand(-1, q.shape[1], -1, -1) for x in (key, value))
        mask = partial(block.mask, sliding_window, q)
        if softcap is not None or s_aux is not None:
            output = _explicit_attention(q @ k.mT * scale, v, mask(), softcap, s_aux)
        elif block.is_causal and k.shape[2] <= (sliding_window or k.shape[2]):
            output = causal.attend(q, k, v, scale)
        else:
            output = scaled_dot_product_attention(q, k, v, mask(), scale=scale)
        outputs.append(output.permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2).unsqueeze(0), None


def head_shapes(config: Any) -> list[HeadShape]:
    """Return each layer's heads, its key heads, and their width."""
    shapes = []
    for layer in config.per_layer_config:
        heads = getattr(layer, "num_attention_heads", 1)
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        shapes.append((heads, getattr(layer, "num_key_value_heads", None) or heads, width))
    return shapes


def key_sources(config: Any) -> dict[int, int]:
    """Map each layer that has no keys and values of its own to the layer whose it reads."""
    modes = list(enumerate(getattr(config, "kv_sharing_modes", ())))
    sources = {config.layer_types[layer]: layer for layer, mode in modes if mode == "store"}
    return {
        layer: sources[config.layer_types[layer]]
        for layer, mode in modes
        if mode == "reuse" and sources
    }


def flex_agrees(config: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Say whether flex attention compiles here, and equals the blocks in values and gradients."""
    shapes = dict.fromkeys(head_shapes(config))
    return all(_flex_agrees(shape, config, dtype, device) for shape in shapes)


@torch.inference_mode(False)
@torch.enable_grad()
def _flex_agrees(heads: HeadShape, config: Any, dtype: torch.dtype, device: torch.device) -> bool:
    tree, (query_heads, key_heads, width) = Tree(), heads
    for branch in range(3):
        tree.insert((0,) * (LEAST - 99 * branch) + (1,) * 70)
    runs, generator = tree.take_runs(), torch.Generator().manual_seed(0)
    shapes = [(1, count, len(tree), width) for count in (query_heads, key_heads, key_heads)]
    drawn = [torch.randn(shape, generator=generator) for shape in shapes]
    q, k, v = states = [x.to(device, dtype).requires_grad_() for x in drawn]
    attend = partial(tree_attention, nn.Module(), q, k, v, None, tree_store=None)

    def results(flex: Flex | None) -> list[Tensor]:
        output = attend(tree_blocks=lazy_blocks(runs, device, config), tree_flex=flex)[0].float()
        return [output, *(g.float() for g in torch.autograd.grad(output.square().sum(), states))]

    wanted, tolerance = results(None), 1e-3 if dtype == torch.float32 else 0.05
    try:
        pairs = zip(results(Flex.of(tree, runs, device)), wanted, strict=True)
        if all((got - want).norm() <= tolerance * want.norm() for got, want in pairs):
            return True
        cause = "it disagreed in a trial"
    except Exception as error:  # the compiler has errors of many kinds
        cause = str(error).partition("\n")[0]
    log.warning(f"Attention goes a block at a time, since flex attention fails here: {cause:.150}")
    return False


def _has_causal(device: torch.device) -> bool:
    return device.type == "cpu" and causal.is_available()


def _explicit_attention(
    scores: Tensor, value: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attend with what the fused kernel lacks: capped scores (Gemma 2) and sinks (GPT-OSS)."""
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = (scores + mask).float()
    if sinks is not None:
        column = sinks.view(*scores.shape[:2], 1, 1).expand(-1, -1, scores.shape[2], 1)
        scores = torch.cat([scores, column], -1)
    return scores.softmax(-1)[..., : value.shape[2]].to(value.dtype) @ value


AttentionInterface.register(NAME, tree_attention)
