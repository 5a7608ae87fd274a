"""What is to be scored, and cutting it into trees."""

import math
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from perstep.engine.logits import Read
from perstep.engine.tree import Ids, Paths, Tree, batches, packs


class ScoreRequest(NamedTuple):
    """An action to score after a context. `allowed` has the permitted ids at each of its tokens.

    A token for which it has none is scored over the whole vocabulary.
    `among` has, for each of its decisions, other ids whose log-probs are wanted too.
    """

    context: Ids
    action: Ids
    allowed: tuple[Ids, ...] | None = None
    temperature: float = 1.0
    among: tuple[Ids, ...] | None = None

    @classmethod
    def of(
        cls,
        context: Sequence[int],
        action: Sequence[int],
        allowed: Sequence[Sequence[int]] | None,
        temperature: float,
    ) -> Self:
        """Return the request for ids that are kept as lists."""
        return cls(
            tuple(context), tuple(action), tuple(map(tuple, allowed or ())) or None, temperature
        )

    def decisions(self) -> list[int]:
        """Return where in the action the model had a choice. Other tokens have log-prob 0."""
        return [i for i in range(len(self.action)) if not self.allowed or len(self.allowed[i]) != 1]


class ValueRequest(ScoreRequest):
    """Asks for the value head's output before each token of the action, and for no log-probs."""

    output = 0


class SecondValueRequest(ValueRequest):
    """Asks for the second output of a head that has two."""

    output = 1


class Limits(NamedTuple):
    """How large a pack may be, as in `tree.packs`. A request past `stable_length` goes alone."""

    stable_length: int
    budget: int = sys.maxsize
    enough: int = sys.maxsize
    stretch: float = 0
    branch_cost: int = 0
    shares: bool = True  # or else a pack is a batch of rows


class Pack(NamedTuple):
    """A tree, and what is read from it. Each request lies whole in one."""

    tree: Tree
    members: list[int]
    places: list[int]  # among all the requests' decisions: those of the reads, then of the values
    reads: list[Read]
    tokens: list[Ids]  # for each read, the one that was taken and then `among`
    valued: list[tuple[int, int]]  # slots, each with an output of the value head


def needed(request: ScoreRequest) -> Ids:
    """Return the ids that the model must read: those before the request's last decision."""
    if not request.context:
        raise ValueError("an action cannot be scored after an empty context")
    decisions = request.decisions()
    return request.context + request.action[: decisions[-1]] if decisions else ()


def cut(requests: Sequence[ScoreRequest], limits: Limits) -> Iterator[Pack]:
    decisions = [request.decisions() for request in requests]
    starts = [0, *accumulate(map(len, decisions))]
    for tree, paths in _trees(requests, limits):
        pack, value_places = Pack(tree, list(paths), [], [], [], []), list[int]()
        for member, path in paths.items():
            context, action, allowed, temperature, among = request = requests[member]
            slots = [path[len(context) + i - 1] for i in decisions[member]]
            if isinstance(request, ValueRequest):
                pack.valued.extend((slot, request.output) for slot in slots)
                value_places += range(starts[member], starts[member + 1])
                continue
            for n, (i, slot) in enumerate(zip(decisions[member], slots, strict=True)):
                pack.reads.append(Read(slot, allowed[i] or None if allowed else None, temperature))
                pack.tokens.append((action[i], *(among[n] if among else ())))
            pack.places.extend(range(starts[member], starts[member + 1]))
        pack.places.extend(value_places)
        yield pack


def balanced(requests: Sequence[ScoreRequest], limits: Limits, ways: int) -> list[Pack]:
    """Cut packs for rounds of `ways`: no more rounds than need be, and the largest pack small.

    They are sorted by their tokens, so that those of one round take about as long.
    """
    sizes = [len(tree) for tree, _ in _trees(requests, limits)]
    most, largest = math.ceil(len(sizes) / ways) * ways, min(limits.budget, max(sizes, default=0))
    finer = [limits._replace(budget=largest * n // 64) for n in range(64)]
    first = bisect_left(finer, True, key=lambda own: len([*_trees(requests, own)]) <= most)
    return sorted(cut(requests, [*finer, limits][first]), key=lambda pack: -len(pack.tree))


def _trees(requests: Sequence[ScoreRequest], limits: Limits) -> Iterator[tuple[Tree, Paths]]:
    shared: dict[int, Ids] = {}
    for member, request in enumerate(requests):
        if not (ids := needed(request)):
            continue
        if len(request.context) + len(request.action) <= limits.stable_length:
            shared[member] = ids
        else:
            alone = Tree()
            yield alone, {member: alone.insert(request.context + request.action)}
    members, sequences = list(shared), list(shared.values())
    if limits.shares:
        trees = packs(sequences, limits.budget, limits.enough, limits.stretch, limits.branch_cost)
    else:
        trees = batches(sequences, min(limits.budget, limits.enough))
    for tree, paths in trees:
        yield tree, {members[i]: path for i, path in paths.items()}
