"""An engine and an optimiser of which each process holds a part.

Each does to its own part what an unsharded one does to the whole. The leader announces its calls,
and the followers make the same ones.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.tensor import DTensor

from perstep.core.settings import ModelSettings, Readout, TrainSettings
from perstep.engine import fsdp, upgrading
from perstep.engine.core import Engine
from perstep.engine.hardware import choose_device, choose_dtype
from perstep.engine.network import Network
from perstep.engine.optimiser import HEAD, Optimiser


class ShardedEngine(Engine):
    """Its `weights` and their `average` are this process's parts. The value head is whole.

    Attributes:
        announce: Has the followers call a method of their own engine, with these arguments.
        split: Every parameter of the model, by name.
    """

    def __init__(self, network: Network, tokenizer: Any, settings: ModelSettings) -> None:
        self.root = fsdp.finish(network.model)
        self.announce: Callable[..., None] = lambda method, *arguments: None
        self.split: dict[str, DTensor] = dict(network.model.named_parameters())
        self._swaps: list[ExitStack] = []
        super().__init__(network, tokenizer, settings)

    @classmethod
    def load_part(
        cls,
        settings: ModelSettings,
        lora_rank: int,
        seed: int = 0,
        gradient_checkpointing: bool | None = None,
        readout: Readout | None = None,
    ) -> Self:
        """Do as `load`, in all the processes of a group together."""
        dtype = choose_dtype(settings.dtype, choose_device(settings.device))
        place = partial(fsdp.shard, dtype=dtype)
        return cast(
            "Self", cls.load(settings, lora_rank, seed, gradient_checkpointing, readout, place)
        )

    def make_optimiser(self, settings: TrainSettings) -> Optimiser:
        self.announce("make_optimiser", settings)
        self.optimiser = ShardedOptimiser(self, settings)
        return self.optimiser

    def whole_weights(self) -> dict[str, Tensor]:
        return self._gathered(list(self.weights))

    def restart(self) -> None:
        self.announce("restart")
        super().restart()

    def follow(self, rate: float) -> None:
        self.announce("follow", rate)
        super().follow(rate)

    def at_start(self) -> AbstractContextManager[None]:
        return self._everywhere("at_start")

    def on_average(self) -> AbstractContextManager[None]:
        return self._everywhere("on_average")

    def without_adapter(self) -> AbstractContextManager[None]:
        return self._everywhere("without_adapter")

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: nn.Parameter(fsdp.local(w)) for name, w in super()._trainable().items()}

    def _write(self, folder: Path, tensors: dict[str, Tensor] | None = None) -> None:
        """Under an adapter, the base model is not written, and so is not gathered."""
        model = self.network.model
        wanted = [
            name
            for name, weight in self.split.items()
            if not isinstance(model, PeftModel) or weight.requires_grad or ".default" in name
        ]
        whole = {id(self.split[name]): w for name, w in self._gathered(wanted).items()}
        state = model.state_dict(keep_vars=True)  # tied weights are one object
        super()._write(folder, {key: whole.get(id(own), own) for key, own in state.items()})

    def _gathered(self, names: Sequence[str]) -> dict[str, Tensor]:
        self.announce("_gathered", names)
        return {name: fsdp.gathered(fsdp.local(w := self.split[name]), w) for name in names}

    @contextmanager
    def _everywhere(self, swap: str) -> Iterator[None]:
        self._enter(swap)
        try:
            yield
        finally:
            self._leave()

    def _enter(self, swap: str) -> None:
        self.announce("_enter", swap)
        self._swaps.append(stack := ExitStack())
        stack.enter_context(getattr(super(), swap)())

    def _leave(self) -> None:
        self.announce("_leave")
        self._swaps.pop().close()

    def _exchange(self, others: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """FSDP reads each part from where it first lay, so it is written over."""
        parts = {name: fsdp.local(self.split[name]).data for name in others}
        before = {name: part.clone() for name, part in parts.items()}
        for name, part in parts.items():
            part.copy_(fsdp.local(others[name]))
        return before


class ShardedOptimiser(Optimiser):
    """Adam treats each number apart, so only the norm and the checkpoint need all the parts."""

    _engine: ShardedEngine

    def clip(self, max_norm: float) -> float:
        self._announce("clip", max_norm)
        weights = self._engine.weights.values()
        own = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        squared = own.square().cpu()
        dist.all_reduce(squared)
        torch.nn.utils.clip_grads_with_norm_(weights, max_norm, norm := squared.sqrt())
        return norm.item()

    def step(self, rate: float, head_rate: float) -> None:
        self._announce("step", rate, head_rate)
        super().step(rate, head_rate)

    def zero_grad(self) -> None:
        self._announce("zero_grad")
        super().zero_grad()

    def reset(self) -> None:
        self._announce("reset")
        super().reset()

    def state(self) -> dict[str, Tensor]:
        self._announce("state")
        tensors = super().state()
        for key, like in self._split_among(tensors).items():
            tensors[key] = fsdp.gathered(tensors[key], like)
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """A checkpoint that does not fit is refused before the followers hear of it."""
        weights = self._engine.whole_weights() | {HEAD: self._head.weight}
        tensors = upgrading.fitted(tensors, weights)
        split = self._split_among(tensors)
        for name in self._engine.weights:
            if f"weight/{name}" not in tensors:
                raise KeyError(name)
        for key, like in split.items():
            if tensors[key].shape != like.shape:
                raise ValueError(f"{key} has the shape {tuple(tensors[key].shape)}")
        steps = {key: tensor for key, tensor in tensors.items() if key.startswith("step/")}
        steps.pop(f"step/{HEAD}", None)  # the leader alone trains the head
        self._announce("_take_parts", steps, list(split))
        self._take_parts(tensors, list(split))

    def _take_parts(self, tensors: Mapping[str, Tensor], keys: Sequence[str]) -> None:
        split = self._split_among(keys)
        parts = {key: fsdp.scattered(tensors.get(key), like) for key, like in split.items()}
        self._take({**tensors, **parts})

    def _split_among(self, keys: Iterable[str]) -> dict[str, DTensor]:
        """Return the keys of tensors that are split, in one order, each with its weight."""
        named = ((key, *key.split("/", 1)) for key in sorted(keys))
        split = self._engine.split
        return {key: split[name] for key, kind, name in named if kind != "step" and name in split}

    def _announce(self, method: str, *arguments: Any) -> None:
        self._engine.announce(f"optimiser.{method}", *arguments)
