"""How much memory a device has free, and how many tokens of a model fit in it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil
import torch
from peft.tuners.lora import ParamWrapper
from torch import nn

from perstep.engine import recurrent

CACHE_SHARE = 0.9  # of a GPU's free memory
LEARNING_SHARE = 0.8
HOST_SHARE = 0.6  # of either, on a CPU or MPS, where other programs need some and nothing retries
GUEST_SHARE = 0.15  # for a frozen model beside one that learns, whose cache is never freed
HOSTS = ("cpu", "mps")
_CGROUP = Path("/sys/fs/cgroup/memory.max")

# The bytes that the backward pass keeps, for each byte that goes into or out of a matrix, and for
# each number of a recurrent state. They are upper bounds, which a test holds on real shapes.
_PER_FEATURE = 1.5
_PER_STATE = 1.0

_learners: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class Sizes:
    """A model's needs, in bytes.

    Attributes:
        token: The keys, values and last hidden state of one token.
        state: The states of all recurrent layers, for one sequence.
        activations: What the backward pass needs of a token.
        checkpointed: The same, where each layer is computed again.
        copies: The weights that the backward pass needs in another form, unless layers are
            computed again: cast to bfloat16, or with the LoRA of the experts added in.
    """

    token: int
    state: int
    activations: int
    checkpointed: int
    copies: int

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, keys: int, state: int) -> "Sizes":
        """`keys` counts the numbers in a token's keys and values, and `model` has no head."""
        config, width = model.config, dtype.itemsize
        layers, hidden = config.num_hidden_layers, config.hidden_size
        kept = _PER_FEATURE * width * _features(model)
        if recurrent.mixers(model):
            kept += _PER_STATE * state / 4
        lean = layers * hidden * width + 3 * kept / layers
        experts = (m.get_param() for m in model.modules() if isinstance(m, ParamWrapper))
        cast = (w for w in model.parameters() if w.dtype == torch.float32 != dtype)
        copies = width * sum(weight.numel() for weight in (*experts, *cast))
        return cls((keys + hidden) * width, state, int(kept), int(min(kept, lean)), copies)


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still take, with those that torch keeps for reuse."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    free: int = psutil.virtual_memory().available
    if _CGROUP.is_file() and (limit := _CGROUP.read_text().strip()).isdecimal():  # a container
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def note_learning(model: nn.Module) -> None:
    """From now on, the caches of other models on its device leave it most of the memory."""
    _learners.add(model)


def cache_bytes(model: Any, gigabytes: float | None, taken: int, of_a_pass: int) -> int:
    """Return how large a sampler's cache may be, of which it has `taken` some already."""
    if gigabytes:
        return max(1, int(gigabytes * 2**30))
    share, free = _share(model.device, CACHE_SHARE), free_memory(model.device) + taken
    if model not in _learners and any(other.device == model.device for other in _learners):
        share = GUEST_SHARE
    return max(1, int(share * max(free - of_a_pass, free / 2)))


def learning_bytes(device: torch.device) -> int:
    return int(_share(device, LEARNING_SHARE) * free_memory(device))


def _share(device: torch.device, of_gpu: float) -> float:
    return HOST_SHARE if device.type in HOSTS else of_gpu


def _features(model: Any) -> int:
    """Count the inputs and outputs of the matrices that a token goes through."""
    config, count = model.config, 0
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 1)
    for name, module in model.named_modules():
        if "lora_" in name or isinstance(module, nn.Embedding | nn.Conv1d):
            continue
        if isinstance(module, nn.Linear):  # which may be quantised, or sharded
            count += module.in_features + module.out_features
            continue
        for weight in module.parameters(recurse=False):
            if weight.ndim == 2:
                count += sum(weight.shape)
            elif weight.ndim == 3:
                count += (chosen or 1) * sum(weight.shape[1:])
    return count
