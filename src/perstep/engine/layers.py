"""Quicker or leaner ways to run a model's layers. No weight and no result changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def speed_up(model: nn.Module) -> None:
    """Store frozen matrices by column on a CPU, and give LoRA layers a short path.

    A decode step has few rows, and with matrices stored by row BLAS spends half of it on
    rearranging them.
    """
    for module in model.modules():
        if type(module) is nn.Linear and _is_frozen_on_cpu(module.weight):
            module.weight.data = module.weight.T.contiguous().T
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


def _is_frozen_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad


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
