"""Quicker or leaner ways to run a model's layers. No weight and no result changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

_PACKED_ROWS = 4  # with fewer rows than this, the plain product is as fast
_PACKED_SIZE = 2**16  # and so it is with a smaller matrix


def speed_up(model: nn.Module) -> None:
    """Give frozen matrices a packed copy for sampling on a CPU, and LoRA layers a short path."""
    frozen = [module for module in model.modules() if _can_pack(module)]
    if sum(module.weight.nbytes for module in frozen) < psutil.virtual_memory().total / 8:
        for module in frozen:
            module.forward = _packed(module)
    for module in model.modules():
        if _is_plain_lora(module):
            module.forward = _lora(module)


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


def _can_pack(module: Any) -> bool:
    return (
        type(module) is nn.Linear
        and not module.weight.requires_grad
        and module.weight.device.type == "cpu"
        and module.weight.dtype == torch.float32
        and module.weight.numel() >= _PACKED_SIZE
        and torch.backends.mkldnn.is_available()
    )


def _packed(module: Any) -> Callable[[Tensor], Tensor]:
    """A decode step has few rows, and BLAS spends most of it rearranging the weights. Do so once."""
    weight, bias = module.weight, module.bias
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    product = torch.ops.mkldnn._linear_pointwise.default

    def forward(x: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled() and x.numel() >= _PACKED_ROWS * x.shape[-1]:
            result: Tensor = product(x, packed, bias, "none", [], "")
            return result
        return linear(x, weight, bias)

    return forward


def _is_plain_lora(module: Any) -> bool:
    return (
        type(module) is LoraLinear
        and type(module.base_layer) is nn.Linear
        and list(module.lora_A) == ["default"]
        and module.lora_B["default"].bias is None
        and not module.lora_variant
    )


def _lora(module: Any) -> Callable[[Tensor], Tensor]:
    """y = W x + scale * B A x, added in place: three operations, where PEFT makes a dozen."""
    base, scale = module.base_layer.forward, module.scaling["default"]
    a, b = module.lora_A["default"].weight, module.lora_B["default"].weight

    def forward(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y: Tensor = base(rows)
        y.addmm_(linear(rows, a.to(y.dtype)), b.to(y.dtype).T, alpha=scale)
        return y.view(*x.shape[:-1], -1)

    return forward
