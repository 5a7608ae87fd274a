"""Quicker or leaner ways to run a model's layers. No weight and no result changes."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.modeling_layers import GradientCheckpointingLayer

from perstep.engine import matrices
from perstep.engine.recompute import recomputed

COPY_BYTES = 2**31  # frozen matrices get a second copy only if all of them fit in this

Place: TypeAlias = Callable[[nn.Module, torch.device], None]
"""Puts a model on its device."""


def speed_up(model: nn.Module, device: torch.device) -> None:
    """Move the model, and give its frozen and LoRA layers a short path.

    Only in float32 on a CPU is an adapter merged: bfloat16 would round most of it away.
    """
    modules: list[Any] = list(model.to(device).modules())
    for module in modules:
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack for inference
            module.support_avx512bf16_for_cpu = False
    quick = [module for module in modules if _is_frozen_float32_on_cpu(module)]
    has_room = sum(module.weight.nbytes for module in quick) <= COPY_BYTES
    for module in quick:
        module.forward = _Frozen(module, has_room)
    for module in filter(_is_plain_lora, modules):
        lora, merges = _Lora(module), has_room and _is_frozen_float32_on_cpu(module.base_layer)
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
    return recomputed(partial(forward, **kwargs), *args)


class _Frozen:
    """y = W x + bias. Given room, W is read from a copy that is made at the first call."""

    def __init__(self, module: nn.Linear, has_room: bool) -> None:
        self.weight, self.bias, self._has_room = module.weight, module.bias, has_room

    @cached_property
    def _copy(self) -> Tensor:
        with torch.inference_mode(False):
            return matrices.lay_out(self.weight) if self._has_room else self.weight

    def __call__(self, x: Tensor) -> Tensor:
        return matrices.product(x, self._copy, self.weight, self.bias)


class _Lora:
    """Two ways to compute y = (W + scale B A) x + bias, where PEFT makes a dozen operations."""

    def __init__(self, module: Any) -> None:
        self.base, self.scale = module.base_layer, module.scaling["default"]
        self.weight, self.bias = self.base.weight, self.base.bias
        self.a, self.b = module.lora_A["default"].weight, module.lora_B["default"].weight
        self._sum = torch.empty(0)
        self._sum_of: object = None

    def apart(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y: Tensor = self.base(rows)
        y.addmm_(linear(rows, self.a.to(y.dtype)), self.b.to(y.dtype).T, alpha=self.scale)
        return y.view(*x.shape[:-1], -1)

    def merged(self, x: Tensor) -> Tensor:
        """One product, with a sum that is made again whenever A or B has changed."""
        a, b = self.a, self.b
        if (now := (a.data_ptr(), a._version, b.data_ptr(), b._version)) != self._sum_of:
            with torch.inference_mode(False), torch.no_grad():
                self._sum = matrices.lay_out(torch.addmm(self.weight, b, a, alpha=self.scale))
            self._sum_of = now
        factors = (self.scale * a, b) if torch.is_grad_enabled() else ()
        return matrices.product(x, self._sum, self.weight, self.bias, *factors)


def _is_frozen_float32_on_cpu(module: nn.Module) -> bool:
    return type(module) is nn.Linear and all(
        w.is_cpu and w.dtype == torch.float32 and not w.requires_grad for w in module.parameters()
    )


def _is_plain_lora(module: Any) -> bool:
    return (
        type(module) is LoraLinear
        and type(module.base_layer) is nn.Linear
        and not any(weight.requires_grad for weight in module.base_layer.parameters())
        and list(module.lora_A) == ["default"]
        and module.lora_B["default"].bias is None
        and not module.lora_variant
    )
