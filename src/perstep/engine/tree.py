"""The prefix tree: every distinct prefix of a set of token sequences gets one slot."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from perstep.core.sequences import shared_length

Ids: TypeAlias = tuple[int, ...]


class Run(NamedTuple):
    """Consecutive slots with no branch among them: the last `new` of a path from the root."""

    path: list[int]
    new: int

    def split(self, size: int) -> Iterator["Run"]:
        """Yield the same slots as runs of at most `size`."""
        for start in range(len(self.path) - self.new, len(self.path), size):
            path = self.path[: start + size]
            yield Run(path, len(path) - start)


@dataclass
class _Branch:
    tokens: Ids = ()
    slots: list[int] = field(default_factory=list)
    forks: dict[tuple[int, int], "_Branch"] = field(default_factory=dict)  # by (offset, token)


class Tree:
    """Slots are numbered as they are added, so sorted sequences are laid out depth first."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._root = _Branch()
        self._runs: list[Run] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def missing(self, sequence: Ids) -> int:
        """Return how many slots `insert` would add."""
        return len(sequence) - len(self._find(sequence)[0])

    def insert(self, sequence: Ids) -> list[int]:
        """Return the slot of each token, adding those that the tree lacks."""
        path, branch, offset = self._find(sequence)
        if not (rest := sequence[len(path) :]):
            return path
        if offset < len(branch.tokens):
            branch = branch.forks.setdefault((offset, rest[0]), _Branch())
        slots = range(len(self), len(self) + len(rest))
        branch.tokens += rest
        branch.slots += slots
        self.tokens += rest
        self.depths += range(len(path), len(sequence))
        extends_last = bool(self._runs) and path[-1:] == self._runs[-1].path[-1:]
        path += slots
        self._runs.append(Run(path, len(rest) + (self._runs.pop().new if extends_last else 0)))
        return path

    def take_runs(self) -> list[Run]:
        """Return the slots added since the last call, in order."""
        runs, self._runs = self._runs, []
        return runs

    def _find(self, sequence: Ids) -> tuple[list[int], _Branch, int]:
        """Return the slots of the longest known prefix, and the branch and offset where it ends."""
        path: list[int] = []
        branch = self._root
        while True:
            offset = shared_length(branch.tokens, sequence[len(path) :])
            path += branch.slots[:offset]
            if len(path) == len(sequence) or (offset, sequence[len(path)]) not in branch.forks:
                return path, branch, offset
            branch = branch.forks[offset, sequence[len(path)]]


def packs(
    sequences: Sequence[Ids], budget: int, enough: int = sys.maxsize, stretch: float = 0
) -> Iterator[tuple[Tree, dict[int, list[int]]]]:
    """Cut sequences into trees, and yield each with the paths of its sequences by index.

    A chain is never cut, so a tree passes `budget` only while it is a single one. A tree of
    `enough` tokens ends early where little of it would have to be computed again. With `stretch`,
    a tree may also hold that many times its longest sequence, so a long trunk keeps its branches.
    """
    tree, paths, longest = Tree(), dict[int, list[int]](), 0
    for chain in _chains(sequences):
        sequence = sequences[chain[-1]]
        missing = tree.missing(sequence)
        is_cheap = len(tree) >= enough and len(sequence) - missing <= len(tree) / 10
        longest = max(longest, len(sequence))
        if is_cheap or len(tree) + missing > max(budget, len(sequence), stretch * longest):
            yield tree, paths
            tree, paths, longest = Tree(), {}, len(sequence)
        path = tree.insert(sequence)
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
