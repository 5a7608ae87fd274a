"""The prefix tree: every distinct prefix of a set of token sequences gets one slot."""

import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from perstep.core.sequences import shared_length

Ids: TypeAlias = tuple[int, ...]
Paths: TypeAlias = dict[int, list[int]]
"""The slots of each sequence's tokens, by its index."""


class Shape(NamedTuple):
    """A tree, for each slot. A slot's descendants are those after it and before its end."""

    depths: NDArray[np.int64]
    parents: NDArray[np.int64]  # -1 for a root
    ends: NDArray[np.int64]


class Tree:
    """Slots are laid out depth first. Insert sequences in sorted order, to share all they can."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._last: Ids = ()
        self._path: list[int] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def missing(self, sequence: Ids) -> int:
        """Return how many slots `insert` would add."""
        return len(sequence) - shared_length(self._last, sequence)

    def insert(self, sequence: Ids, shares: bool = True) -> list[int]:
        """Return the slot of each token, adding those that the tree lacks."""
        known = shared_length(self._last, sequence) if shares else 0
        path = [*self._path[:known], *range(len(self), len(self) + len(sequence) - known)]
        if known < len(sequence):
            self.tokens += sequence[known:]
            self.depths += range(known, len(sequence))
            self._last, self._path = sequence, path
        return path

    def shape(self) -> Shape:
        depths, slots = np.array(self.depths), np.arange(len(self))
        parents, ends = slots - 1, np.full(len(self), len(self))
        starts = np.flatnonzero(np.diff(depths) != 1) + 1
        path, length = np.full(len(self) + 1, -1), 0  # the slot at each depth; the last stays -1
        for start, stop in pairwise([0, *starts, len(self)]):
            depth = depths[start]
            parents[start], ends[path[depth:length]] = path[depth - 1], start
            length = depth + stop - start
            path[depth:length] = slots[start:stop]
        return Shape(depths, parents, ends)

    def rows(self) -> list[list[int]]:
        """Return the sequences of a tree that shares nothing."""
        roots = [slot for slot, depth in enumerate(self.depths) if not depth]
        return [self.tokens[start:stop] for start, stop in pairwise([*roots, len(self)])]


def packs(
    sequences: Sequence[Ids],
    budget: int,
    enough: int = sys.maxsize,
    stretch: float = 0,
    branch_cost: int = 0,
) -> Iterator[tuple[Tree, Paths]]:
    """Cut sequences into trees, and yield each with the paths of its sequences.

    A chain lies in one tree, which passes `budget` only while it is that one chain. A tree of
    `enough` tokens ends early where little of it would have to be computed again. With `stretch`,
    a tree may also hold that many times its longest sequence, so a long trunk keeps its branches.
    Each branch counts for `branch_cost` more tokens.
    """
    tree, paths, longest, extra = Tree(), Paths(), 0, 0
    for chain in _chains(sequences):
        sequence = sequences[chain[-1]]
        missing = tree.missing(sequence)
        is_cheap = len(tree) >= enough and len(sequence) - missing <= len(tree) / 10
        longest = max(longest, len(sequence))
        if is_cheap or len(tree) + missing + extra > max(budget, len(sequence), stretch * longest):
            yield tree, paths
            tree, paths, longest, extra = Tree(), {}, len(sequence), 0
        path, extra = tree.insert(sequence), extra + branch_cost
        paths |= {index: path[: len(sequences[index])] for index in chain}
    if paths:
        yield tree, paths


def batches(sequences: Sequence[Ids], budget: int) -> Iterator[tuple[Tree, Paths]]:
    """As `packs`, but in rows of like length that share nothing, and fit `budget` when padded."""
    tree, paths, rows = Tree(), Paths(), 0
    for chain in sorted(_chains(sequences), key=lambda chain: len(sequences[chain[-1]])):
        sequence = sequences[chain[-1]]
        if rows and (rows + 1) * len(sequence) > budget:
            yield tree, paths
            tree, paths, rows = Tree(), {}, 0
        path, rows = tree.insert(sequence, shares=False), rows + 1
        paths |= {index: path[: len(sequences[index])] for index in chain}
    if paths:
        yield tree, paths


def _chains(sequences: Sequence[Ids]) -> Iterator[list[int]]:
    """Yield the indices in sorted order, in groups where each sequence starts the next."""
    chain: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        if chain and sequences[index][: len(last := sequences[chain[-1]])] != last:
            yield chain
            chain = []
        chain.append(index)
    if chain:
        yield chain
