"""A pass over consecutive slots of a tree, which can be differentiated.

Depth first, a token's descendants are the slots that follow it, up to an end. So the mask is two
comparisons, and a tile of it is known from the extremes of its slots.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from perstep.engine.layout import TILE, Layout, Sees, Slots, tiled
from perstep.engine.recurrent import PARTS, Mix, State
from perstep.engine.tree import Tree

Saved: TypeAlias = dict[Any, Tensor]
"""What later passes need of one: each layer's keys and values, or its states where they go on."""


class _Segment(NamedTuple):
    """Slots with no fork among them."""

    start: int
    stop: int
    parent: int
    end: int  # of the last slot's descendants


class TreeLayout(Layout):
    """`earlier` has what the passes over all slots before `start` saved."""

    def __init__(
        self,
        tree: Tree,
        device: torch.device,
        start: int = 0,
        stop: int | None = None,
        earlier: Sequence[Saved] = (),
    ) -> None:
        super().__init__()
        self._shape, self._start, self._earlier = tree.shape(), start, earlier
        self._saved: Saved | None = {}
        self.slots = len(tree) if stop is None else stop
        self.tokens = tree.tokens[start : self.slots]
        self._depths = torch.as_tensor(self._shape.depths[: self.slots], device=device)
        self._ends = torch.as_tensor(self._shape.ends[: self.slots], device=device)
        self._queries = torch.arange(start, self.slots, device=device)
        self.positions = self._depths[start:]
        self._turns = np.flatnonzero(np.diff(self._shape.depths) != 1) + 1
        self.runs = [stop - start for start, stop in self._cut_at(self._turns)]

    @classmethod
    def for_trial(cls, device: torch.device) -> Self:
        """Return one with a past, forks, and tiles that are empty, partly seen and full."""
        tree = Tree()
        for branch in range(3):
            tree.insert((0,) * (4 * TILE - 99 * branch) + (1,) * 170)
        return cls(tree, device, start=TILE + 5)

    def saved(self) -> Saved:
        """Hand it over. A layer that runs again in the backward pass then saves nothing."""
        saved, self._saved = self._saved or {}, None
        return saved

    def store(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._joined((layer, "key"), key), self._joined((layer, "value"), value)

    def mix(self, layer: nn.Module, mix: Mix, hidden: Tensor) -> Tensor:
        """Segments that go on run in order. The others need no last state, and so can be padded.

        A layer takes one token after a state for decoding, which has no gradient. So a segment of
        one token is padded too, and its children get it `unread`, with the state before it.
        """
        states: dict[int, State] = {-1: {}}
        outputs: dict[_Segment, Tensor] = {}
        leaves = defaultdict[object, list[tuple[_Segment, Tensor, State]]](list)
        sizes = [segment.stop - segment.start for segment in self._segments]
        for segment, row in zip(self._segments, hidden.split(sizes), strict=True):
            before = dict(states.get(segment.parent) or self._state_at(layer, segment.parent))
            row = torch.cat([before.pop("unread"), row]) if "unread" in before else row
            if segment.end > segment.stop and len(row) > 1:
                output, states[segment.stop - 1] = mix(row[None], before)
                outputs[segment] = output[0, segment.start - segment.stop :]
            else:
                states[segment.stop - 1] = before | {"unread": row}
                leaves[bool(before), len(row).bit_length()].append((segment, row, before))
            if segment.end > self.slots:
                for name, state in states[segment.stop - 1].items():
                    self._save((layer, segment.stop - 1, name), state)
        for batch in leaves.values():
            segments, rows, befores = zip(*batch, strict=True)
            width = max(2, *map(len, rows))
            padded = torch.stack([pad(row, (0, 0, 0, width - len(row))) for row in rows])
            before = {name: torch.cat([own[name] for own in befores]) for name in befores[0]}
            for segment, row, output in zip(segments, rows, mix(padded, before)[0], strict=True):
                outputs[segment] = output[: len(row)][segment.start - segment.stop :]
        return torch.cat([outputs[segment] for segment in self._segments])

    def sees(self, window: int) -> Sees:
        queries, depths, ends = self._queries, self._depths, self._ends
        beyond = depths + window

        def sees(row: Tensor, key: Tensor) -> Tensor:
            query = queries[row]
            return (key <= query) & (query < ends[key]) & (depths[query] < beyond[key])

        return sees

    def keys(self, start: int, stop: int) -> Slots:
        return np.flatnonzero(self._shape.ends[: self._start + stop] > self._start + start)

    def tiles(self, window: int) -> tuple[Tensor, Tensor]:
        first, last = (x[:, None] for x in _extremes(self._queries))
        highest, deepest = (x[:, None] for x in _extremes(self.positions))
        starts = torch.arange(0, self.slots, TILE, device=self.positions.device)
        (soonest, latest), (top, bottom) = _extremes(self._ends), _extremes(self._depths)
        some = (starts <= last) & (first < latest) & (highest < bottom + window)
        full = (starts + TILE - 1 <= first) & (last < soonest) & (deepest < top + window)
        return some[None], full[None]

    @cached_property
    def _segments(self) -> list[_Segment]:
        parents, ends = self._shape.parents, self._shape.ends
        spans = self._cut_at(np.union1d(self._turns, parents[self._turns] + 1))
        return [_Segment(a, b, int(parents[a]), int(ends[b - 1])) for a, b in spans]

    def _cut_at(self, slots: Slots) -> list[tuple[int, int]]:
        within = slots[(self._start < slots) & (slots < self.slots)].tolist()
        return list(pairwise([self._start, *within, self.slots]))

    def _joined(self, name: Hashable, new: Tensor) -> Tensor:
        self._save(name, new)
        earlier = [saved[name] for saved in self._earlier]
        return torch.cat([*earlier, new], 1) if earlier else new

    def _save(self, name: Hashable, value: Tensor) -> None:
        if self._saved is not None:
            self._saved[name] = value

    def _state_at(self, layer: nn.Module, slot: int) -> State:
        return {
            name: saved[layer, slot, name]
            for saved in self._earlier
            for name in (*PARTS, "unread")
            if (layer, slot, name) in saved
        }


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest of each tile."""
    tiles = tiled(values)
    return tiles.amin(1), tiles.amax(1)
