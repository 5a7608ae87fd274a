"""Real models' shapes on torch's meta device, which stands in for a GPU.

Its tensors have sizes and no values. So it shows memory, operators and mixed devices, and it
refuses whatever would make the host wait for a result.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from perstep.engine import flex, layers, memory
from perstep.engine.lora import Lora, make_trainable
from perstep.engine.network import Network

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128}
_QWEN3 |= {"max_position_embeddings": 131_072}
SHAPES = {
    "Qwen3-8B": _QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12_288}
    | {"num_hidden_layers": 36, "num_attention_heads": 32},
    "Qwen3-0.6B": _QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "tie_word_embeddings": True}
    | {"num_hidden_layers": 28, "num_attention_heads": 16},
    "Qwen3.5-9B": {"model_type": "qwen3_5_text"},
    "Nemotron-H": {"model_type": "nemotron_h", "layers_block_type": ["mamba", "mlp", "attention"]},
    "LFM2": {"model_type": "lfm2", "layer_types": ["conv", "conv", "full_attention"]}
    | {"num_hidden_layers": 3},
}


def model_of(name, device, **changes):
    """Return a model of that shape, with random weights in bfloat16 and LoRA of rank 16."""
    with torch.device(device):
        config = AutoConfig.for_model(**SHAPES[name] | changes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = make_trainable(model.requires_grad_(False), Lora(16), seed=0)
    layers.speed_up(model, torch.device(device))
    return model


class Device(TorchDispatchMode):
    """While it is entered, counts operators and the bytes alive, and fails past `total`."""

    def __init__(self, total):
        super().__init__()
        self.total, self.taken, self.peak, self.failures = total, 0, 0, 0
        self.operators = Counter()
        self._alive = weakref.WeakSet()

    def take(self, tensor):
        storage = tensor.untyped_storage()
        if not tensor.is_meta or storage in self._alive:
            return
        if self.taken + storage.nbytes() > self.total:
            self.failures += 1
            raise torch.OutOfMemoryError("the simulated device is full")
        self._alive.add(storage)
        self.taken += storage.nbytes()
        self.peak = max(self.peak, self.taken)
        weakref.finalize(storage, self._free, storage.nbytes())

    def free_memory(self, _):
        return self.total - self.taken

    def _free(self, size):
        self.taken -= size

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        given = tree_leaves((args, kwargs))
        self.operators[operator, *(tuple(x.shape) if torch.is_tensor(x) else x for x in given)] += 1
        for tensor in filter(torch.is_tensor, tree_leaves(output)):
            self.take(tensor)
        return output


class _FlexAttention(torch.autograd.Function):
    """Keeps and makes what the real kernel does."""

    @staticmethod
    def forward(ctx, query, key, value):
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        ctx.save_for_backward(query, key, value, output, output[..., 0].float())
        return output

    @staticmethod
    def backward(ctx, gradient):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


def _flex_attention(query, key, value, **options):
    return _FlexAttention.apply(query, key, value), SimpleNamespace(lse=None)


@contextmanager
def simulated(name, total=80e9, **changes):
    """Yield a network that takes the CUDA branches, and its device of `total` bytes."""
    device = Device(total)
    with (
        mock.patch.object(Network, "flat"),  # the trial at loading has no values to compare
        mock.patch.object(Network, "agree", return_value=True),
        mock.patch.object(flex, "_kernel", return_value=_flex_attention),
        mock.patch.object(memory, "free_memory", device.free_memory),
    ):
        network = Network(model_of(name, "meta", **changes))
        network.fuses_sampling = network.fuses_scoring = True
        for weight in network.model.parameters():
            device.take(weight)
        yield network, device
