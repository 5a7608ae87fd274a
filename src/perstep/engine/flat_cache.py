"""The stock model's own cache, kept while an action is being written."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch

from perstep.engine import memory
from perstep.engine.flat_decoding import Batch, padded_length
from perstep.engine.logits import Logits
from perstep.engine.network import Network, lookup
from perstep.engine.tree import Ids

LONGEST = 2  # a batch holds rows up to this many times as long as its shortest
BATCH = 4  # and prompts of so many passes' tokens, since rows join no batch later


@dataclass(eq=False)
class Row:
    """A sequence, and the batch that has read all but its `unread` last tokens."""

    ids: list[int]
    unread: int = 0
    batch: Batch | None = None
    place: int = 0

    def __len__(self) -> int:
        return len(self.ids)


class FlatCache:
    """Sequences that start together run as a batch, and equal ones are read once."""

    keeps_turns = False

    def __init__(self, network: Network, gigabytes: float | None, pass_tokens: int) -> None:
        self.computed = 0
        self._network, self._gigabytes, self._pass_tokens = network, gigabytes, pass_tokens
        self.clear()

    def clear(self) -> None:
        self._held = self._capacity = 0

    @property
    def room(self) -> int:
        return self._capacity - self._held

    def hold(self, ids: Ids) -> Row:
        if not self._held:  # padding takes room, and so does the copy made at each token
            of_a_pass = BATCH * self._pass_tokens * self._network.sizes.checkpointed
            size = memory.cache_bytes(self._network.model, self._gigabytes, 0, of_a_pass)
            self._capacity = size // (LONGEST * self._network.sizes.token)
        self._held += len(ids)
        return Row(list(ids))

    def extend(self, held: Row, ids: Ids) -> None:
        held.ids += ids
        held.unread += len(ids)
        self._held += len(ids)

    def release(self, held: Row) -> None:
        self._held -= len(held)

    def read(self, sequences: Sequence[Row]) -> tuple[Logits, list[int]]:
        going, fresh = defaultdict[Batch, list[Row]](list), defaultdict[Ids, list[Row]](list)
        for row in sequences:
            if row.batch and row.unread == 1 and self._goes_on(row.batch, len(row)):
                going[row.batch].append(row)
            else:
                fresh[tuple(row.ids)].append(row)
        for batch, rows in going.items():
            batch.extend([row.place for row in rows], [row.ids[-1] for row in rows])
            self.computed += len(rows)
            for place, row in enumerate(rows):
                row.place, row.unread = place, 0
        batches = list(going)
        for prompts in self._alike(list(fresh)):
            batches.append(Batch.start(self._network, prompts))
            self.computed += sum(map(len, prompts))
            for place, prompt in enumerate(prompts):
                for row in fresh[prompt]:
                    row.batch, row.place, row.unread = batches[-1], place, 0
        ends = accumulate((len(batch.logits) for batch in batches), initial=0)
        starts: dict[Batch | None, int] = dict(zip(batches, ends, strict=False))
        logits = lookup(torch.cat([batch.logits for batch in batches]))
        return logits, [starts[row.batch] + row.place for row in sequences]

    @cached_property
    def _padded_length(self) -> int:
        return padded_length(self._network)

    def _goes_on(self, batch: Batch, length: int) -> bool:
        if batch.cache is None:  # the model keeps none, and reads each row afresh
            return False
        if batch.mask is not None and batch.mask.shape[1] >= self._padded_length:
            return False
        return length <= self._network.stable_length

    def _alike(self, prompts: list[Ids]) -> Iterator[list[Ids]]:
        """The activations of a batch's prompts exist at once, which bounds its size."""
        batch: list[Ids] = []
        for prompt in sorted(prompts, key=len):
            shortest = len(batch[0]) if batch else 0
            pads = shortest < len(prompt) <= LONGEST * shortest
            fits = (len(batch) + 1) * len(prompt) <= BATCH * self._pass_tokens
            is_alike = len(prompt) == shortest or (pads and len(prompt) < self._padded_length)
            if batch and not (is_alike and fits):
                yield batch
                batch = []
            batch.append(prompt)
        if batch:
            yield batch
