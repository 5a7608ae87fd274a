"""Attention of a long run on a CPU, with no mask.

The run sees all the keys before it, and its own causally. Each part is one call of torch's flash
kernel. They are joined by their log-sum-exps: o = Σ exp(l_i - l) o_i, with l = log Σ exp(l_i).
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def is_available() -> bool:
    """The kernel's two operators are not public, so they are tried."""
    x, aten = torch.ones(1, 1, 2, 8), torch.ops.aten
    try:
        output, total = aten._scaled_dot_product_flash_attention_for_cpu(
            x, x, x, 0.0, True, scale=1.0
        )
        aten._scaled_dot_product_flash_attention_for_cpu_backward(
            x, x, x, x, output, total, 0.0, True, scale=1.0
        )
    except (AttributeError, RuntimeError, ValueError):
        return False
    return True


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The queries are those of the last keys. All are (batch, heads, tokens, dim)."""
    apply: Callable[..., Tensor] = _Causal.apply
    return apply(q.to(v.dtype), k.to(v.dtype), v, scale)


class _Causal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        parts = [kernel(q, *own, 0.0, causal, scale=scale) for *own, causal in _parts(q, k, v)]
        output, total = parts[0]
        for other, own in parts[1:]:
            total = total.logaddexp(own)
            output.lerp_(other, (own - total).exp()[..., None].to(output.dtype))
        ctx.save_for_backward(q, k, v, output, total)
        ctx.scale = scale
        joined: Tensor = output
        return joined

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Given the joined output and l, the kernel's gradient is each part's true share."""
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        q, k, v, output, total = ctx.saved_tensors
        parts = [
            kernel(grad, q, *own, output, total, 0.0, causal, scale=ctx.scale)
            for *own, causal in _parts(q, k, v)
        ]
        of_q, of_k, of_v = zip(*parts, strict=True)
        return sum(of_q[1:], of_q[0]), torch.cat(of_k, 2), torch.cat(of_v, 2), None


def _parts(q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor, bool]]:
    past = k.shape[2] - q.shape[2]
    before = [(k[:, :, :past], v[:, :, :past], False)] if past else []
    return [*before, (k[:, :, past:], v[:, :, past:], True)]
