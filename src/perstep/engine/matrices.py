"""Products with frozen float32 matrices on a CPU, through oneDNN where torch has it.

A decode step has few rows, and BLAS spends half of it on rearranging the matrix. oneDNN can do that
once, and unlike MKL it uses the widest vectors of every maker's processors.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

SMALL = 2**16  # for fewer numbers than this, a call to oneDNN costs more than it saves
_KERNELS = 96  # that are kept
_ROWS = 8  # what the layout is chosen for; it suits thousands too


def lay_out(weight: Tensor) -> Tensor:
    """Return a copy of a matrix in the order in which `times` reads it."""
    if not _suits(weight):
        return weight.T.contiguous().T
    copy: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS)
    return copy


def times(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x W' + bias, with no gradient."""
    return _onednn(x, weight, bias) if _suits(weight) and x.numel() else linear(x, weight, bias)


def product(
    x: Tensor, copy: Tensor, weight: Tensor, bias: Tensor | None, *factors: Tensor
) -> Tensor:
    """x (W + B A)' + bias, where `copy` holds that sum. `factors` is A and B, or empty.

    The gradient goes to x and the factors.
    """
    if not torch.is_grad_enabled():
        return times(x, copy, bias)
    apply: Callable[..., Tensor] = _Product.apply
    return apply(x, copy, weight, bias, *factors)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, copy: Tensor, weight: Tensor, bias: Tensor | None, *factors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(weight, *factors, *[x] * bool(factors))
        return times(x, copy, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *adapted = ctx.saved_tensors
        grad_x = times(grad, weight.T) if ctx.needs_input_grad[0] else None
        if not adapted:
            return grad_x, None, None, None
        a, b, x = adapted
        rows, grads = x.flatten(0, -2), grad.flatten(0, -2)
        through_b = grads @ b
        if grad_x is not None:
            grad_x.view_as(rows).addmm_(through_b, a)
        return grad_x, None, None, None, through_b.T @ rows, times(a @ rows.T, grads.T).T


def _suits(weight: Tensor) -> bool:
    return weight.numel() >= SMALL and _has_onednn()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


@cache
def _has_onednn() -> bool:
    """These are the operators of torch's own compiler. They are not public, so they are tried.

    oneDNN and torch keep a kernel for each shape that they have met, and each number of rows is
    another. By default those would grow to over a gigabyte in a long run.
    """
    for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache_size, str(_KERNELS))
    x, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    try:
        copy = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS)
        return torch.equal(_onednn(x, copy, None), x @ weight.T)
    except (AttributeError, RuntimeError):
        return False
