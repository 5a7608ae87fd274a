"""One model with its sampler and its scorer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn

from perstep.engine import layers, loading
from perstep.engine.cache import FlatCache, TreeCache, tokens_in
from perstep.engine.hardware import choose_device, choose_dtype, keep_freed_memory
from perstep.engine.network import Network
from perstep.engine.sampling import Sampler
from perstep.engine.scoring import Scorer
from perstep.settings import ModelSettings


class Engine:
    """A model that samples and scores. `version` counts the changes to its weights."""

    def __init__(self, network: Network, tokenizer: Any, settings: ModelSettings) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.version = 0
        self.scorer = Scorer(network, settings.pack_tokens)
        capacity = tokens_in(network, settings.cache_gb)
        self.sampler = Sampler(
            FlatCache(network, capacity)
            if network.obstacle
            else TreeCache(network, capacity, settings.pack_tokens)
        )
        self.weights: dict[str, nn.Parameter] = {
            name: weight
            for name, weight in network.model.named_parameters()
            if weight.requires_grad
        }
        self._start = {name: w.detach().to("cpu", copy=True) for name, w in self.weights.items()}

    @classmethod
    def load(
        cls,
        settings: ModelSettings,
        lora_rank: int | None = None,
        seed: int = 0,
        gradient_checkpointing: bool = False,
    ) -> Self:
        """Load a model: frozen, or given a `lora_rank` trainable. Rank 0 trains every weight."""
        device = choose_device(settings.device)
        dtype = choose_dtype(settings.dtype, device)
        # Weights that learn stay in float32: bfloat16 would round most updates away.
        model, tokenizer = loading.load(settings.model, torch.float32 if lora_rank == 0 else dtype)
        if lora_rank is not None:
            model = loading.make_trainable(model, lora_rank, seed)
        layers.speed_up(model.to(device))
        if device.type == "cpu" and lora_rank is not None:
            keep_freed_memory()
        if gradient_checkpointing:
            layers.checkpoint_layers(model)
        return cls(Network(model, dtype), tokenizer, settings)

    @property
    def computed(self) -> int:
        """How many tokens have gone through the model."""
        return self.sampler.cache.computed + self.scorer.computed

    def set_version(self, version: int) -> None:
        """Note that the weights have changed, which makes everything cached stale."""
        self.version = version
        self.sampler.reset()

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """Score with the weights as they were loaded."""
        current = {name: weight.data for name, weight in self.weights.items()}
        try:
            for name, weight in self.weights.items():
                weight.data = self._start[name].to(weight.device)
            yield
        finally:
            for name, weight in self.weights.items():
                weight.data = current[name]
