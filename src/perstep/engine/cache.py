"""What the sampler remembers between tokens, for as long as the weights stay the same."""

import sys
from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise
from typing import Protocol, TypeVar

from perstep.engine import memory, snapshots
from perstep.engine.layout import TILE
from perstep.engine.logits import Logits
from perstep.engine.network import Network
from perstep.engine.paged_layout import PagedLayout, Pools, Run
from perstep.engine.pages import Page, Pages, Path
from perstep.engine.snapshots import Snapshots
from perstep.engine.tree import Ids

CPU_PAGE = 16  # tokens. Blocks of attention read whole ranges, and so do better with small gaps.
LEAST_BATCH = 8  # each size of batch compiles a kernel
IDLE_BYTES = 2**31  # on a CPU or MPS, a pool grows past this only for what is held

Held = TypeVar("Held", bound=Sized)


class Cache(Protocol[Held]):
    """Gives the logits that follow sequences, computing as little as it can.

    Attributes:
        keeps_turns: Whether holding a sequence after its action saves work in the next turn.
    """

    computed: int
    keeps_turns: bool

    @property
    def room(self) -> int:
        """How many more tokens could be held. It takes any, and this then falls below 0."""

    def hold(self, ids: Ids) -> Held:
        """Take on a sequence. Nothing is computed until it is read."""

    def extend(self, held: Held, ids: Ids) -> None: ...

    def release(self, held: Held) -> None: ...

    def read(self, sequences: Sequence[Held]) -> tuple[Logits, list[int]]:
        """Return logits, and the slot that holds those after each sequence."""

    def clear(self) -> None:
        """Forget everything and free the memory."""


class PagedCache:
    """Keys, values and the last hidden state of every node of one prefix tree.

    The pools double as they fill, up to `gigabytes` or else to what the device has free. Recurrent
    states may take half of that.
    """

    keeps_turns = True

    def __init__(self, network: Network, gigabytes: float | None, pass_tokens: int) -> None:
        self.computed = 0
        self._network, self._gigabytes, self._pass_tokens = network, gigabytes, pass_tokens
        self._page = CPU_PAGE if network.device.type == "cpu" else TILE
        self.clear()

    def clear(self) -> None:
        self._pages = Pages(self._page)
        self._pools = Pools(self._pages)
        self._snapshots = Snapshots() if self._network.sizes.state else None
        self._paths, self._bytes = 0, 0

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools.tensors.values())

    @property
    def room(self) -> int:
        if self._snapshots and self._paths * snapshots.A_PATH > self._most_states:
            return -1
        return (self._most_pages - 1 - self._pages.held) * self._page

    def hold(self, ids: Ids) -> Path:
        if not self._bytes:
            self._measure()
        self._paths += 1
        self._pages.extend(path := Path(), ids)
        return path

    def extend(self, held: Path, ids: Ids) -> None:
        self._pages.extend(held, ids)

    def release(self, held: Path) -> None:
        self._paths -= 1
        self._pages.release(held)

    def read(self, sequences: Sequence[Path]) -> tuple[Logits, list[int]]:
        """Paths that were read before take a pass of their own, which is mostly a token each."""
        going = [path for path in sequences if path.prompt is not None]
        fresh = sorted((path for path in sequences if path.prompt is None), key=len)
        if self._snapshots:
            self._snapshots.trim(self._kept_states - 2 * len(sequences))
        decoding, prefill = ([r for p in paths for r in self._plan(p)] for paths in (going, fresh))
        self._fit_pools()
        for runs in (*self._passes(decoding), *self._passes(prefill)):
            self._compute(runs)
        for path in fresh:
            path.prompt = len(path)
        if self._snapshots:
            for run in decoding:
                if run.start > (run.path.prompt or 0):
                    self._snapshots.drop(run.path, run.start)
        slots = [path.indices[-1] * self._page + path.counts[-1] - 1 for path in sequences]
        return self._network.head(self._pools.tensors["hidden"]), slots

    @property
    def _most_pages(self) -> int:
        share = self._bytes // 2 if self._snapshots else self._bytes
        return share // (self._network.sizes.token * self._page)

    @property
    def _kept_pages(self) -> int:
        """How many there may be before idle ones are evicted."""
        size = self._network.sizes.token * self._page
        return min(self._most_pages, max(self._pools.pages, self._worth(self._pages.held, size)))

    @property
    def _most_states(self) -> int:
        return self._bytes // 2 // self._network.sizes.state

    @property
    def _kept_states(self) -> int:
        worth = self._worth(self._paths * snapshots.A_PATH, self._network.sizes.state)
        return min(self._most_states, max(self._pools.states, worth))

    def _worth(self, held: int, size: int) -> int:
        """Return how many things of this size are worth keeping, with those that are held.

        It rises in doublings, since a pool is copied whenever it grows.
        """
        if self._gigabytes or self._network.device.type not in memory.HOSTS:
            return sys.maxsize
        return max(IDLE_BYTES // size, 2 << held.bit_length())

    def _measure(self) -> None:
        of_a_pass = self._pass_tokens * self._network.sizes.checkpointed
        self._bytes = memory.cache_bytes(
            self._network.model, self._gigabytes, self.nbytes, of_a_pass
        )

    def _plan(self, path: Path) -> list[Run]:
        """Return the runs that a path lacks. From now on they count as computed."""
        self._pages.place(path, self._kept_pages)
        states, end = self._snapshots, len(path)
        start, source = states.latest(path) if states else (path.computed(), snapshots.START)
        stops, runs = {start, end} | (snapshots.forks(path, start) if states else set()), []
        for first, stop in pairwise(sorted(stops)):
            target = states.add(path, stop) if states else snapshots.SCRATCH
            for low, high in pairwise([*range(first, stop, self._pass_tokens), stop]):
                runs.append(Run(path, low, high, source, target))
                source = target
        for page, _, count in path.spans(start, end):
            page.computed = max(page.computed, count)
        return runs

    def _fit_pools(self) -> None:
        """The memory is measured again, since other models may have taken some."""
        pools = self._pools
        if (used := self._pages.used) > pools.pages:
            self._measure()
            pools.pages = max(used, min(2 * used, self._kept_pages))
        if self._snapshots and (used := self._snapshots.used) > pools.states:
            pools.states = max(used, min(2 * used, self._kept_states))

    def _passes(self, runs: Sequence[Run]) -> Iterator[list[Run]]:
        batch, size = list[Run](), 0
        for run in runs:
            if size + run.stop - run.start > self._pass_tokens:
                yield batch
                batch, size = [], 0
            batch.append(run)
            size += run.stop - run.start
        if batch:
            yield batch

    def _compute(self, runs: list[Run]) -> None:
        """For the fused kernel a decode step is padded to a power of two, so few shapes occur."""
        size, is_fused = sum(run.stop - run.start for run in runs), self._network.fuses_sampling
        if is_fused and size == len(runs):
            runs = runs + [_PADDING] * (max(LEAST_BATCH, 2 ** (size - 1).bit_length()) - size)
        layout = PagedLayout(runs, self._pools, self._network.device)
        layout.is_fused = is_fused
        self._pools.write("hidden", 0, layout.slots, layout.written, self._network.hidden(layout))
        self.computed += size


def _padding() -> Run:
    """Return a token on page 0, which no sequence has."""
    path = Path()
    path.pages.append(Page(tokens=(0,), index=0))
    path.counts.append(1)
    path.indices.append(0)
    return Run(path, 0, 1)


_PADDING = _padding()
