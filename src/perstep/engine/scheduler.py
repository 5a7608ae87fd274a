"""Which samples are written at each step, and which episodes the cache keeps between turns.

If all episodes took turns in a cache that is too small, each would evict what another is about to
need. So those that came first stay resident until they end, and the others wait for their room.
"""

from collections import deque
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

import torch

from perstep.core.errors import log
from perstep.engine.cache import Cache
from perstep.engine.sampling import Sample, draw

MARGIN = 128  # tokens that a resident is expected to add, at the least
_CRAMPED = (
    "Not all episodes fit in the sampler's cache, so some wait for others. "
    "More free memory, or a larger cache_gb if you have set it, would be faster."
)


@dataclass(eq=False)
class _Resident:
    """An episode's latest sample. Once that is done, the episode is between turns."""

    sample: Sample
    held: Sized

    @property
    def growth(self) -> int:
        return len(self.held) - self.sample.seat.first_length


class Sampler:
    """A batch that samples can join and leave between any two tokens."""

    def __init__(self, cache: Cache[Any]) -> None:
        self.cache = cache
        self._has_warned = False
        self.reset()

    def __len__(self) -> int:
        return len(self._queue) + self.running

    @property
    def running(self) -> int:
        return sum(not resident.sample.done for resident in self._residents)

    def reset(self) -> None:
        """Drop all samples and the cache. Call this whenever the weights change."""
        self._queue: deque[Sample] = deque()
        self._residents: list[_Resident] = []  # in the order of their admission
        self._growth = 0.0  # by how much the episodes that ended had grown, as a moving mean
        self._has_freed = False
        self.cache.clear()

    @torch.inference_mode()
    def step(self, new: Iterable[Sample] = ()) -> list[Sample]:
        """Take on `new`, add a token to each sample that fits, and return those that ended.

        Episodes end on another thread. To be the same in every run, a batch looks for that only
        when it has new samples or none at all.
        """
        try:
            return self._step(new)
        except BaseException:  # such as Ctrl-C, after which pages would pass for computed
            self.reset()
            raise

    def _step(self, new: Iterable[Sample]) -> list[Sample]:
        new = sorted(new, key=lambda sample: (sample.context, sample.seed))
        forced = [sample for sample in new if sample.done]
        if new or not self.running:
            self._resume([sample for sample in new if not sample.done])
            self._has_freed = True
        self._make_room()
        if self._has_freed:
            self._admit()
        if not (batch := [resident for resident in self._residents if not resident.sample.done]):
            return forced
        samples = [resident.sample for resident in batch]
        lengths = [len(sample.action) for sample in samples]
        draw(samples, *self.cache.read([resident.held for resident in batch]))
        for resident, sample, length in zip(batch, samples, lengths, strict=True):
            if not sample.done:
                self.cache.extend(resident.held, sample.action[length:])
            elif not (sample.seat.is_open and self.cache.keeps_turns):
                self._remove(resident)
                self._has_freed = True
        return forced + [sample for sample in samples if sample.done]

    def _resume(self, samples: list[Sample]) -> None:
        """Let go of the episodes that have ended, and start the next turn of the residents."""
        idle = {}
        for resident in [resident for resident in self._residents if resident.sample.done]:
            if resident.sample.seat.is_open:
                idle[resident.sample.seat] = resident
            else:
                self._growth += (resident.growth - self._growth) / 8
                self._remove(resident)
        for sample in samples:
            sample.seat.first_length = sample.seat.first_length or len(sample.context)
            if sample.seat in idle:
                resident = idle.pop(sample.seat)
                before, resident.sample = resident.held, sample
                resident.held = self.cache.hold(sample.context + sample.action)
                self.cache.release(before)
            else:
                self._queue.append(sample)

    def _admit(self) -> None:
        """Start samples while all residents have room to grow. An empty batch takes any one."""
        self._has_freed = False
        reserved, is_empty = sum(map(self._reserve, self._residents)), not self.running
        while self._queue:
            sample = self._queue[0]
            resident = _Resident(sample, self.cache.hold(sample.context + sample.action))
            reserved += self._reserve(resident)
            if reserved > self.cache.room and not is_empty:
                self.cache.release(resident.held)
                break
            self._residents.append(resident)
            self._queue.popleft()
            is_empty = False
        self._make_room()

    def _make_room(self) -> None:
        """Put out the latest residents, but never the only one that is running."""
        while self.cache.room < 0:
            is_alone = self.running == 1
            others = (r for r in reversed(self._residents) if r.sample.done or not is_alone)
            if not (latest := next(others, None)):
                return
            self._remove(latest)
            if not latest.sample.done:
                self._queue.appendleft(latest.sample)
            if not self._has_warned:
                log.warning(_CRAMPED)
                self._has_warned = True

    def _reserve(self, resident: _Resident) -> float:
        return max(self._growth - resident.growth, min(MARGIN, resident.sample.max_tokens))

    def _remove(self, resident: _Resident) -> None:
        self._residents.remove(resident)
        self.cache.release(resident.held)
