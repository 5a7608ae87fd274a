"""Layers that carry a state and attend to nothing: convolutions, gated delta nets and Mamba-2.

Each stock layer is given rows that have no fork in them, and a stand-in for its cache. So it keeps
its own formulas and kernels, and its state becomes a value that can be copied and differentiated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

PARTS = ("conv", "recurrent")

State: TypeAlias = dict[str, Tensor]
"""A layer's last inputs and its recurrent state, with a row for each sequence. It starts empty."""

Mix: TypeAlias = Callable[[Tensor, State], tuple[Tensor, State]]
"""From (rows, tokens, dim) and the state before them, to the output and the state after them."""


def mixers(model: nn.Module) -> list[nn.Module]:
    """Return the recurrent layers, each of which has a short convolution of its own."""
    return [
        module
        for module in model.modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def follow_layouts(model: nn.Module) -> None:
    """Have the recurrent layers go by the layout of a pass, where it has one."""
    for layer in mixers(model):
        layer.forward = partial(_forward, layer, layer.forward)


def _forward(
    layer: nn.Module, stock: Callable[..., Tensor], hidden_states: Tensor, **kwargs: Any
) -> Tensor:
    if "layout" not in kwargs:
        return stock(hidden_states, **kwargs)

    def mix(rows: Tensor, before: State) -> tuple[Tensor, State]:
        cache = _Cache(before)
        return stock(rows, cache=cache), cache.state

    output: Tensor = kwargs["layout"].mix(layer, mix, hidden_states.squeeze(0))
    return output.unsqueeze(0)


class _Cache:
    """What such a layer asks of a `transformers` cache. Nothing is written in place."""

    def __init__(self, state: State) -> None:
        self.state = dict(state)

    def is_recording_past(self, layer: int) -> bool:
        return True  # which keeps a layer from its kernel that writes in place

    def get_conv_state(self, layer: int, state_idx: int) -> Tensor | None:
        return self.state.get("conv")

    def update_conv_state(
        self, inputs: Tensor, layer: int, state_idx: int, conv_kernel_size: int
    ) -> Tensor:
        reach = conv_kernel_size - 1
        before = self.state["conv"] if self.state else inputs.new_zeros(*inputs.shape[:2], reach)
        inputs = torch.cat([before, inputs], -1)
        self.state["conv"] = inputs[..., -reach:].clone()
        return inputs

    def get_recurrent_state(self, layer: int, state_idx: int) -> Tensor | None:
        return self.state.get("recurrent")

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, layer: int) -> None:
        self.state["recurrent"] = state
