"""A tree goes through the model in pieces, with the gradient that one pass would give.

What several packs start with is a piece that is computed once. The packs read its keys and values
as leaves, which collect their gradients. After the last of them, one backward pass takes the sum
through the piece.

A tree that is too long for one pass is cut as well. Only its last piece keeps its activations. The
others keep their keys, values and states, and run again in the backward pass, one at a time.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise, takewhile
from typing import NoReturn

import torch
from torch import Tensor

from perstep.core.sequences import shared_length
from perstep.engine import flex
from perstep.engine.network import Network
from perstep.engine.recompute import recomputed
from perstep.engine.tree import Tree
from perstep.engine.tree_layout import Saved, TreeLayout

LEAST = 64  # tokens; fewer are not worth a pass of their own


class Trunk:
    """The first `length` slots of a tree, which other trees share."""

    def __init__(self, network: Network, pass_tokens: int = sys.maxsize) -> None:
        self.length = 0
        self.network = network
        self._pass_tokens = max(LEAST, pass_tokens)
        self._shared: list[_Stretch] = []

    def hidden(self, tree: Tree) -> Tensor:
        """Return the last hidden state of every slot of a tree that starts with this trunk."""
        shared = self._leaves()
        last = max(self.length, len(tree) - self._pass_tokens)
        pieces = shared + self._recomputed(tree, last, shared)
        pieces.append(self._pass(tree, last, len(tree), list(pieces)))
        return torch.cat([piece["hidden"] for piece in pieces])

    def under(self, trees: Sequence[Tree]) -> Iterator[int]:
        """For each tree, become as much of its start as others share. Yield the slots added."""
        shared = [shared_length(*pair) for pair in pairwise(map(_stem, trees))] + [0]
        has_room = all(len(tree) <= self._pass_tokens for tree in trees)
        for place, tree in enumerate(trees):
            before, ends = self.length, accumulate(islice(shared, place, None), min)
            for end in sorted({*takewhile(lambda end: end >= self.length + LEAST, ends)}):
                if end >= self.length + LEAST:
                    self._grow(tree, end, has_room)
            yield self.length - before
            while self.length > shared[place]:
                self.length -= sum(len(piece["hidden"]) for piece in self._shared[-1].leaves)
                self._shared.pop().backward()

    def _leaves(self) -> list[Saved]:
        return [piece for stretch in self._shared for piece in stretch.leaves]

    def _grow(self, tree: Tree, end: int, keeps_activations: bool) -> None:
        if keeps_activations:
            pieces = [self._pass(tree, self.length, end, self._leaves())]
        else:
            pieces = self._recomputed(tree, end, self._leaves())
        self._shared.append(_Stretch(pieces))
        self.length = end

    def _recomputed(self, tree: Tree, end: int, earlier: list[Saved]) -> list[Saved]:
        """Return the pieces from this trunk's end to `end`, which keep no activations."""
        pieces: list[Saved] = []
        self._is_fused(end)  # its trial takes a gradient, which cannot be within a checkpoint
        for start in range(self.length, end, self._pass_tokens):
            given = tree, start, min(end, start + self._pass_tokens), earlier + pieces
            if torch.is_grad_enabled():
                pieces.append(recomputed(self._pass, *given))
            else:
                pieces.append(self._pass(*given))
        return pieces

    def _is_fused(self, keys: int) -> bool:
        return keys >= flex.LEAST and self.network.fuses_scoring

    def _pass(self, tree: Tree, start: int, stop: int, earlier: list[Saved]) -> Saved:
        layout = TreeLayout(tree, self.network.device, start, stop, earlier)
        layout.is_fused = self._is_fused(stop)
        hidden = self.network.hidden(layout)
        return layout.saved() | {"hidden": hidden}


class _Stretch:
    """Pieces that the same packs share, and that these read as `leaves`."""

    def __init__(self, pieces: list[Saved]) -> None:
        self._outputs = [output for piece in pieces for output in piece.values()]
        self.leaves = [
            {name: x.detach().requires_grad_(x.requires_grad) for name, x in piece.items()}
            for piece in pieces
        ]

    def backward(self) -> None:
        leaves = [leaf for piece in self.leaves for leaf in piece.values()]
        reached = [(n, leaf.grad) for n, leaf in enumerate(leaves) if leaf.grad is not None]
        torch.autograd.backward([self._outputs[n] for n, _ in reached], [g for _, g in reached])
        for leaf in leaves:
            if leaf.requires_grad:
                leaf.grad = None
                leaf.register_hook(_too_late)


def _stem(tree: Tree) -> tuple[int, ...]:
    """Return the tokens before the first fork, and never all of them."""
    forks = (depth for slot, depth in enumerate(tree.depths) if depth != slot)
    return tuple(tree.tokens[: min(forks, default=len(tree) - 1)])


def _too_late(_: Tensor) -> NoReturn:
    raise RuntimeError("call backward on each pack's loss before taking the next")
