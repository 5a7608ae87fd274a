"""A pass of the sampler, whose past lies in pools of pages.

The host sends a few small tables, and all else is derived on the device. So the operations of a
decode step and their shapes depend on nothing but the sizes of the batch and of the pools.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from perstep.engine.layout import TILE, Layout, Sees, Slots, tiled
from perstep.engine.pages import Pages, Path
from perstep.engine.recurrent import PARTS, Mix
from perstep.engine.snapshots import SCRATCH, START


class Run(NamedTuple):
    """The tokens of a path between two depths, and the indices of the states around them."""

    path: Path
    start: int
    stop: int
    source: int = START
    target: int = SCRATCH


class Pools:
    """Tensors by name, which are made when they are first written and grow to the sizes here."""

    def __init__(self, tree: Pages) -> None:
        self.page_size, self.depths = tree.size, tree.depths
        self.pages, self.states = tree.used, 0
        self.tensors: dict[Hashable, Tensor] = {}

    def write(self, name: Hashable, dim: int, size: int, index: Tensor, new: Tensor) -> Tensor:
        pool = self.tensors.get(name)
        if pool is None or pool.shape[dim] < size:
            grown = new.new_zeros(*new.shape[:dim], size, *new.shape[dim + 1 :])
            if pool is not None:
                grown.narrow(dim, 0, pool.shape[dim]).copy_(pool)
            pool = self.tensors[name] = grown
        return pool.index_copy_(dim, index, new)


class _Rows(NamedTuple):
    """Consecutive runs of one length, none of which starts from another's state."""

    tokens: int
    sources: Tensor
    targets: Tensor


class PagedLayout(Layout):
    """A key is seen if its page is on the query's path that far, and it is no deeper."""

    def __init__(self, runs: Sequence[Run], pools: Pools, device: torch.device) -> None:
        super().__init__()
        self._runs, self._pools, size = runs, pools, pools.page_size
        self.slots, self.runs = pools.pages * size, [run.stop - run.start for run in runs]
        self.is_batch = max(self.runs) == 1
        self.tokens, positions, written = list[int](), list[int](), list[int]()
        counts = np.zeros((len(runs), pools.pages), dtype=np.uint8)
        for row, (path, start, stop, _, _) in zip(counts, runs, strict=True):
            row[path.indices] = path.counts
            positions += range(start, stop)
            for page, low, high in path.spans(start, stop):
                assert page.index is not None
                self.tokens += page.tokens[low:high]
                written += range(page.index * size + low, page.index * size + high)
        self._owners, self._host_counts = np.repeat(np.arange(len(runs)), self.runs), counts
        table = torch.as_tensor(np.array([positions, written, self._owners]), device=device)
        self.positions, self.written, self._rows = table
        self._counts = torch.as_tensor(counts, device=device)
        depths = np.zeros(pools.pages, dtype=np.int32)
        depths[: len(pools.depths)] = pools.depths
        self._depths = torch.as_tensor(depths, device=device)
        self._batches = list(_independent(runs, device)) if pools.states else []

    @classmethod
    def for_trial(cls, device: torch.device) -> list[Self]:
        """Return a prefill and a decode step, over paths that fork within pages."""
        pages, paths = Pages(TILE), [Path() for _ in range(4)]
        for branch, path in enumerate(paths):
            pages.extend(path, (0,) * (3 * TILE - 70 * branch) + (1,) * 150)
            pages.place(path, capacity=0)
        pools = Pools(pages)
        prefill = cls([Run(path, 0, len(path)) for path in paths], pools, device)
        return [
            prefill,
            cls([Run(path, len(path) - 1, len(path)) for path in paths], pools, device),
        ]

    def store(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys = self._pools.write((layer, "key"), 1, self.slots, self.written, key)
        return keys, self._pools.write((layer, "value"), 1, self.slots, self.written, value)

    def mix(self, layer: nn.Module, mix: Mix, hidden: Tensor) -> Tensor:
        pools, outputs = self._pools, []
        parts = hidden.split([batch.tokens for batch in self._batches])
        for (_, sources, targets), part in zip(self._batches, parts, strict=True):
            kept = {name: pools.tensors.get((layer, name)) for name in PARTS}
            before = {
                n: pool.index_select(0, sources) for n, pool in kept.items() if pool is not None
            }
            output, after = mix(part.unflatten(0, (len(sources), -1)), before)
            for name, state in after.items():
                pools.write((layer, name), 0, pools.states, targets, state)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs)

    def sees(self, window: int) -> Sees:
        rows, counts, depths, size = self._rows, self._counts, self._depths, self._pools.page_size
        positions = self.positions
        before = positions - window

        def sees(query: Tensor, key: Tensor) -> Tensor:
            page, offset = key // size, key % size
            depth, is_on_path = depths[page] + offset, offset < counts[rows[query], page]
            return is_on_path & (depth <= positions[query]) & (depth > before[query])

        return sees

    def keys(self, start: int, stop: int) -> Slots:
        first, last, size = self._owners[start], self._owners[stop - 1], self._pools.page_size
        offsets = np.arange(size)
        if first < last:
            counts = self._host_counts[first : last + 1].max(0)
            pages = np.flatnonzero(counts)
            return np.asarray((pages[:, None] * size + offsets)[offsets < counts[pages, None]])
        run = self._runs[first]
        path = np.array(run.path.indices)[:, None] * size + offsets
        slots: Slots = path[offsets < np.array(run.path.counts)[:, None]]
        later = sum(self.runs[: first + 1]) - stop  # the run's tokens after these queries
        return slots[: run.stop - later]

    def tiles(self, window: int) -> tuple[Tensor, Tensor]:
        """A page is a tile."""
        rows, positions = self._rows[:, None], self.positions[:, None]
        if not self.is_batch:
            rows, positions = tiled(self._rows), tiled(self.positions)
        counts, depths = self._counts[rows], self._depths
        highest, deepest = positions.amin(1, keepdim=True), positions.amax(1, keepdim=True)
        last = depths + TILE - 1
        some = (counts.amax(1) > 0) & (depths <= deepest) & (highest < last + window)
        full = (counts.amin(1) == TILE) & (last <= highest) & (deepest < depths + window)
        return (some[:, None], full[:, None]) if self.is_batch else (some[None], full[None])


def _independent(runs: Sequence[Run], device: torch.device) -> Iterator[_Rows]:
    batches, made = list[list[Run]](), set[int]()
    for run in runs:
        last = batches[-1][-1] if batches else None
        if not last or run.stop - run.start != last.stop - last.start or run.source in made:
            batches.append([])
            made.clear()
        batches[-1].append(run)
        made.add(run.target)
    for batch in batches:
        states = torch.tensor([(run.source, run.target) for run in batch], device=device)
        yield _Rows(sum(run.stop - run.start for run in batch), states[:, 0], states[:, 1])
