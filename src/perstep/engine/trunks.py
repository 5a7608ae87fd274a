"""What several packs start with is computed once, forward and backward.

The packs read its keys and values as leaves, which collect their gradients. After the last of them,
one backward pass takes the sum through the trunk. So memory holds no more than a pack's tokens.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise, takewhile
from typing import NoReturn

import torch
from torch import Tensor, nn

from perstep.core.sequences import shared_length
from perstep.engine.network import Network
from perstep.engine.tree import Run, Tree

LEAST = 64  # tokens; fewer are not worth a pass of their own


class Trunk:
    """The first `length` slots of a tree, in pieces that each took one pass."""

    def __init__(self, network: Network) -> None:
        self.length = 0
        self.network = network
        self._pieces: list[_Piece] = []

    def hidden(self, tree: Tree) -> Tensor:
        """Return the last hidden state of every slot of a tree that starts with this trunk."""
        first, *others = tree.take_runs()
        new = first.new - self.length
        rest = [Run(first.path, new), *others] if new else others
        return _joined(self._pieces, "hidden", self._pass(tree, rest, None))

    def under(self, trees: Sequence[Tree]) -> Iterator[int]:
        """For each tree, become as much of its start as others share. Yield the slots added."""
        shared = [shared_length(*pair) for pair in pairwise(map(_stem, trees))] + [0]
        for place, tree in enumerate(trees):
            before, ends = self.length, accumulate(islice(shared, place, None), min)
            for end in sorted({*takewhile(lambda end: end >= self.length + LEAST, ends)}):
                if end >= self.length + LEAST:
                    self._grow(tree, end)
            yield self.length - before
            while self.length > shared[place]:
                self.length -= self._pieces[-1].size
                self._pieces.pop().backward()

    def _grow(self, tree: Tree, end: int) -> None:
        states: dict[object, Tensor] = {}
        states["hidden"] = self._pass(tree, [Run(list(range(end)), end - self.length)], states)
        self._pieces.append(_Piece(states))
        self.length = end

    def _pass(self, tree: Tree, runs: list[Run], states: dict[object, Tensor] | None) -> Tensor:
        """A layer that runs again in the backward pass gets the same pieces, and saves nothing."""
        pieces = list(self._pieces)

        def store(layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if states is not None and "hidden" not in states:
                states.update({(layer, "key"): key, (layer, "value"): value})
            return _joined(pieces, (layer, "key"), key), _joined(pieces, (layer, "value"), value)

        return self.network.hidden(tree, runs, store)


class _Piece:
    def __init__(self, states: dict[object, Tensor]) -> None:
        self.size, self._states = len(states["hidden"]), states
        self.leaves = {n: s.detach().requires_grad_(s.requires_grad) for n, s in states.items()}

    def backward(self) -> None:
        reached = {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        torch.autograd.backward([self._states[name] for name in reached], list(reached.values()))
        self._states.update(self.leaves)  # a checkpointed layer's closure would keep the graph
        for leaf in self.leaves.values():
            if leaf.requires_grad:
                leaf.register_hook(_too_late)


def _joined(pieces: Sequence[_Piece], name: object, new: Tensor) -> Tensor:
    return torch.cat([*(piece.leaves[name] for piece in pieces), new], -2) if pieces else new


def _stem(tree: Tree) -> tuple[int, ...]:
    """Return the tokens before the first fork, and never all of them."""
    forks = (depth for slot, depth in enumerate(tree.depths) if depth != slot)
    return tuple(tree.tokens[: min(forks, default=len(tree) - 1)])


def _too_late(_: Tensor) -> NoReturn:
    raise RuntimeError("call backward on each pack's loss before taking the next")
