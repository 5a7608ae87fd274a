"""One forward pass: a row of new tokens, what each of them sees, and where their past is kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from perstep.engine.recurrent import Mix

TILE = 128  # flex attention takes so many queries and keys at a time
NO_WINDOW = 2**30

Slots: TypeAlias = NDArray[np.int64]
Sees: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""From the places of queries in the row and the slots of keys, to whether each is seen."""


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    window: int = NO_WINDOW
    softcap: float | None = None  # as in Gemma 2
    sinks: Tensor | None = None  # a logit for each head, as in GPT-OSS


class Layout(ABC):
    """The row is made of runs, which are stretches of one sequence. All layers share one layout.

    Attributes:
        runs: The length of each.
        slots: How many keys a layer has, the new ones among them.
        is_fused: Whether flex attention serves the pass.
        is_batch: Whether each token is a sequence of its own to that kernel, as in decoding.
    """

    tokens: Sequence[int]
    positions: Tensor
    runs: Sequence[int]
    slots: int
    is_fused = False
    is_batch = False

    def __init__(self) -> None:
        self._shared: dict[Hashable, Any] = {}

    def shared(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        """Return `make(self, *arguments)`, which only the first layer to ask has to compute."""
        if (make, arguments) not in self._shared:
            self._shared[make, arguments] = make(self, *arguments)
        return self._shared[make, arguments]

    @abstractmethod
    def store(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Keep a layer's new keys and values, and return those of every slot.

        All are (heads, tokens, dim).
        """

    @abstractmethod
    def mix(self, layer: nn.Module, mix: Mix, hidden: Tensor) -> Tensor:
        """Pass (tokens, dim) through a recurrent layer, each run from the state before it."""

    @abstractmethod
    def sees(self, window: int) -> Sees:
        """Return the mask, as a function that may be compiled."""

    @abstractmethod
    def keys(self, start: int, stop: int) -> Slots:
        """Return the slots that these queries see. For a part of one run, that is its path."""

    @abstractmethod
    def tiles(self, window: int) -> tuple[Tensor, Tensor]:
        """Say of each tile whether a query in it may see a key, and whether all see all.

        Both are (batch, tiles of queries, tiles of keys).
        """


def tiled(values: Tensor) -> Tensor:
    """Return a row for each tile. The last is filled up with the last value."""
    return torch.cat([values, values[-1:].expand(-len(values) % TILE)]).view(-1, TILE)
