"""A model's weights and gradients, split among the processes of a group by FSDP2.

Each weight is cut along its first axis. A layer is whole only while it computes. What lies outside
the layers, such as the embeddings, is whole for a pass, since the scorer reads it directly.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch import distributed as dist
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from perstep.core.errors import InputError
from perstep.engine import wrappers

T = TypeVar("T")

_ROOT = "_sharded_root"


class Root(nn.Module):
    """FSDP's outermost module. All the processes run each pass together, as `root(work)`.

    Attributes:
        reached: The names of the weights that a backward pass has reached in this process.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.reached: set[str] = set()
        self._watched: set[str] = set()

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    def watch(self, prefix: str, unit: nn.Module, inputs: Any, output: Any) -> None:
        """After a unit's forward pass, see to it that each of its weights will have a gradient.

        FSDP sums those that have one, and so needs the same ones in every process. But a pack
        may leave some out: one that asks only for values does not pass the output layer.
        """
        if not torch.is_grad_enabled():
            return
        whole = {
            name: weight
            for name, weight in unit.named_parameters(prefix)
            if weight.requires_grad and not isinstance(weight, DTensor)
        }
        for name in whole.keys() - self._watched:
            whole[name].register_post_accumulate_grad_hook(partial(self._note, name))
        self._watched.update(whole)

        def fill(_: Any) -> None:
            for weight in whole.values():
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)

        first = output[0] if isinstance(output, tuple) else output
        register_multi_grad_hook([first], fill, mode="any")

    def _note(self, name: str, _: Tensor) -> None:
        self.reached.add(name)


def shard(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Put this process's part of each weight on the device. Gradients are summed, in float32.

    Weights that are kept in another format than `dtype` are cast as they are gathered. Autocast
    would hold a whole copy of the model for the backward pass.

    What lies outside the layers is left whole, for the model to be tried, until `finish`.
    """
    stock: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    text = set(wrappers.text_model(stock).modules())  # a tower runs only where there is an image
    layers = {
        name: part
        for name, part in model.named_modules()
        if isinstance(part, GradientCheckpointingLayer) and part in text
    }
    if not layers:
        raise InputError("compute.shard finds no layers in this model")
    mesh, root = init_device_mesh(device.type, (dist.get_world_size(),)), Root(model)
    cast_to = None if stock.dtype == dtype else dtype
    precision = MixedPrecisionPolicy(cast_to, torch.float32, cast_forward_inputs=False)
    for part in (*reversed(layers.values()), root):
        unit: Any = fully_shard(part, mesh=mesh, reshard_after_forward=True, mp_policy=precision)
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    for name, layer in layers.items():
        layer.register_forward_hook(partial(root.watch, name), prepend=True)
    root.register_forward_hook(lambda _, *given: root.watch("", model, *given), prepend=True)
    with torch.no_grad():
        root(lambda: None)  # FSDP takes the first module that runs for the outermost
    unit.unshard()
    vars(model)[_ROOT] = root  # and not as a submodule


def finish(model: nn.Module) -> Root:
    """Split what `shard` left whole, and return the model's root."""
    root: Any = vars(model).pop(_ROOT)
    root.reshard()
    assert isinstance(root, Root)
    return root


def local(tensor: Tensor) -> Tensor:
    """Return this process's part of a tensor, in the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(part: Tensor, like: DTensor) -> Tensor:
    """Return the whole of a tensor that is split as `like` is. The first process alone gets it."""
    split = DTensor.from_local(
        part.to(like.device),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )
    whole = split.full_tensor()
    return torch.empty(0) if dist.get_rank() else whole.to("cpu", copy=True)


def scattered(whole: Tensor | None, like: DTensor) -> Tensor:
    """Return this process's part of a tensor, on the CPU. The first process alone gives it."""
    given = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    if whole is not None:
        given.copy_(whole)
    return distribute_tensor(given, like.device_mesh, like.placements).to_local().cpu()
