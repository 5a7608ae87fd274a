"""Attention over a whole pass in one kernel, for CUDA.

The kernel reads keys where they lie, and skips every tile that the layout says is empty.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from perstep.core.errors import log
from perstep.engine import blocks
from perstep.engine.layout import NO_WINDOW, TILE, Layout, Scoring

LEAST = 512  # tokens; a smaller tree is a few blocks anyway
VARIANTS = 64  # of the kernel: by kind of pass, of layer, and of size. torch allows 8 by default.

_failed: set[object] = set()  # kinds of pass


class Heads(NamedTuple):
    """What decides which kernel a layer gets."""

    queries: int
    keys: int
    key_width: int
    value_width: int
    has_window: bool
    softcap: float | None
    has_sinks: bool

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Self:
        sizes = query.shape[-3], key.shape[-3], key.shape[-1], value.shape[-1]
        return cls(*sizes, scoring.window < NO_WINDOW, scoring.softcap, scoring.sinks is not None)


def attend(layout: Layout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """From (heads, tokens, dim) to (tokens, heads, dim)."""
    # torch takes its decoding kernel for a batch of known size with under 128 queries a row.
    # That kernel suits one query, and has no variant at all for some numbers of them.
    if layout.is_batch:
        rows, options = query.transpose(0, 1)[:, :, None], None
        torch._dynamo.mark_static(rows, 0)
    else:
        rows, options = query[None], {"BACKEND": "TRITON"}
    output, extra = _kernel()(
        rows,
        key[None],
        value[None],
        score_mod=_capped(scoring.softcap) if scoring.softcap else None,
        block_mask=layout.shared(_block_mask, scoring.window),
        scale=scoring.scale,
        enable_gqa=True,
        kernel_options=options,
        return_aux=AuxRequest(lse=scoring.sinks is not None),
    )
    if scoring.sinks is not None:  # the keys keep e^l / (e^l + e^sink) of the weight
        kept = (extra.lse - scoring.sinks[:, None]).sigmoid()
        output = output * kept[..., None].to(output.dtype)
    tokens: Tensor = output.transpose(1, 2).flatten(0, 1)
    return tokens


def attend_if_it_compiles(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
) -> Tensor:
    """A pass may need a variant that no trial has met. Where that fails, the blocks serve."""
    size = len(layout.tokens) if layout.is_batch else len(layout.tokens) < TILE
    kind = layout.is_batch, size, torch.is_grad_enabled(), Heads.of(query, key, value, scoring)
    if kind not in _failed:
        try:
            return attend(layout, query, key, value, scoring)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            _failed.add(kind)
            _warn(str(error))
    return blocks.attend(layout, query, key, value, scoring)


def agrees(layouts: Sequence[Layout], layers: Iterable[Heads], dtype: torch.dtype) -> bool:
    """Say whether the kernel compiles here, and equals the blocks in values and any gradients."""
    tolerance = 1e-3 if dtype == torch.float32 else 0.05
    try:
        errors = (_error(layout, heads, dtype) for heads in layers for layout in layouts)
        if all(error <= tolerance for error in errors):
            return True
        cause = "it disagreed in a trial"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler has errors of many kinds
        cause = str(error)
    _warn(cause)
    return False


def _warn(cause: str) -> None:
    cause = cause.partition("\n")[0]
    log.warning(f"Attention goes a block at a time, since flex attention fails here: {cause:.150}")


def _error(layout: Layout, heads: Heads, dtype: torch.dtype) -> float:
    generator, learns = torch.Generator().manual_seed(0), torch.is_grad_enabled()

    def drawn(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator).to(layout.positions.device, dtype)
        return values.requires_grad_(learns)

    query = drawn(heads.queries, len(layout.tokens), heads.key_width)
    key = drawn(heads.keys, layout.slots, heads.key_width)
    value = drawn(heads.keys, layout.slots, heads.value_width)
    window = TILE + 9 if heads.has_window else NO_WINDOW
    sinks = drawn(heads.queries) if heads.has_sinks else None
    scoring = Scoring(heads.key_width**-0.5, window, heads.softcap, sinks)

    def results(way: Callable[..., Tensor]) -> list[Tensor]:
        output = way(layout, query, key, value, scoring).float()
        inputs = query, key, value
        return [output, *(torch.autograd.grad(output.square().sum(), inputs) if learns else ())]

    pairs = zip(results(attend), results(blocks.attend), strict=True)
    errors = [(got - wanted).float().norm() / wanted.float().norm() for got, wanted in pairs]
    return torch.stack(errors).max().item()


def _block_mask(layout: Layout, window: int) -> BlockMask:
    sees, (some, full) = layout.sees(window), layout.tiles(window)

    def in_row(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(query, key)

    def in_batch(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(batch, key)

    return BlockMask.from_kv_blocks(
        *_listed(some & ~full),
        *_listed(full),
        BLOCK_SIZE=TILE,
        mask_mod=in_batch if layout.is_batch else in_row,
        seq_lengths=(1 if layout.is_batch else len(layout.tokens), layout.slots),
        compute_q_blocks=not torch.is_inference_mode_enabled(),  # for the backward pass
    )


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many tiles each row has, and which. All heads have the same."""
    numbers = tiles[:, None].int()
    return numbers.sum(-1).int(), numbers.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _capped(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: cap * torch.tanh(score / cap)


@cache
def _kernel() -> Callable[..., Any]:
    """With `fullgraph`, too many variants are an error and not a silent matrix of all scores."""
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    patched: Callable[..., Any] = torch._dynamo.config.patch(recompile_limit=VARIANTS)(compiled)
    return patched
