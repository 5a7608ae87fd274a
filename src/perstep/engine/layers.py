"""Quicker or leaner ways to run a model's layers. No weight and no result changes."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

MERGE_BYTES = 2**31  # LoRA layers get a merged copy only if all of them fit in this

Place: TypeAlias = Callable[[nn.Module, torch.device], None]
"""Puts a model on its device."""


def speed_up(model: nn.Module, device: torch.device) -> None:
    """Move the model, store frozen matrices by column on a CPU, and give LoRA layers a short path.

    A decode step has few rows, and with matrices stored by row BLAS spends half of it on
    rearranging them.
    """
    for module in model.to(device).modules():
        if type(module) is nn.Linear and _is_frozen_float32_on_cpu(module.weight):
            module.weight.data = module.weight.T.contiguous().T
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack for inference
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    adapted: list[Any] = [module for module in model.modules() if _is_plain_lora(module)]
    has_room = sum(module.weight.nbytes for module in adapted) <= MERGE_BYTES
    for module in adapted:
        lora = _Lora(module)
        # In bfloat16, merging would round most of the adapter away.
        merges = has_room and _is_frozen_float32_on_cpu(module.weight)
        module.forward = lora.merged if merges else lora.apart


def checkpoint_layers(model: nn.Module) -> None:
    """Recompute each layer in the backward pass.

    The switch in `transformers` works only in training mode, which also turns dropout on.
    """
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = partial(_checkpointed, module.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


class _Lora:
    """Two ways to compute y = (W + scale B A) x + bias, where PEFT makes a dozen operations."""

    def __init__(self, module: Any) -> None:
        self.weight, self.bias = module.base_layer.weight, module.base_layer.bias
        self.a, self.b = module.lora_A["default"].weight, module.lora_B["default"].weight
        self.scale = module.scaling["default"]
        self._sum = torch.empty(0)
        self._sum_of: object = None

    def apart(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y = linear(rows, self.weight, self.bias)
        y.addmm_(linear(rows, self.a.to(y.dtype)), self.b.to(y.dtype).T, alpha=self.scale)
        return y.view(*x.shape[:-1], -1)

    def merged(self, x: Tensor) -> Tensor:
        """One product, with a sum that is made again whenever A or B has changed."""
        a, b = self.a, self.b
        if (now := (a.data_ptr(), a._version, b.data_ptr(), b._version)) != self._sum_of:
            with torch.inference_mode(False), torch.no_grad():
                torch.addmm(self.weight.T, a.T, b.T, alpha=self.scale, out=self._sum)
            self._sum_of = now
        if not torch.is_grad_enabled():
            return linear(x, self._sum.T, self.bias)
        product: Callable[..., Tensor] = _MergedProduct.apply
        return product(x, a, b, self._sum.T, self.bias, self.scale)


class _MergedProduct(torch.autograd.Function):
    """Multiplies by the merged matrix, and gives the gradient to its low-rank factors."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, merged: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        ctx.save_for_backward(x, a, b, merged)
        ctx.scale = scale
        return linear(x, merged, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, merged = ctx.saved_tensors
        rows, grads = x.flatten(0, -2), grad.flatten(0, -2)
        grad_a = ctx.scale * (grads @ b).T @ rows
        grad_b = grads.T @ (ctx.scale * (rows @ a.T))
        grad_x = (grads @ merged).view(x.shape) if ctx.needs_input_grad[0] else None
        return grad_x, grad_a, grad_b, None, None, None


def _is_frozen_float32_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad


def _is_plain_lora(module: Any) -> bool:
    return (
        type(module) is LoraLinear
        and type(module.base_layer) is nn.Linear
        and not any(weight.requires_grad for weight in module.base_layer.parameters())
        and list(module.lora_A) == ["default"]
        and module.lora_B["default"].bias is None
        and not module.lora_variant
    )
