"""From hidden states to log-probs: only where they are read, and a chunk at a time.

The sampler and the learner both get their distributions here, which is why they agree.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from perstep.engine.recompute import recomputed
from perstep.engine.tree import Ids

CHUNK = 128  # rows of logits that exist at once
COLDEST = 1e-4  # stands in for a temperature of 0
NEVER = -1e30  # finite, so that 0 * log 0 is 0

Logits: TypeAlias = Callable[[list[int], list[int] | None], Tensor]
"""Slots, and token ids or None for all, to the logits of what follows each slot."""


class Read(NamedTuple):
    """A distribution that someone needs: that of the token after `slot`."""

    slot: int
    allowed: Ids | None
    temperature: float


class Chunk(NamedTuple):
    """Distinct reads that are computed together."""

    reads: list[Read]
    columns: list[int] | None  # the ids that any of them allows, or None for the vocabulary
    members: list[int]  # which of the original reads these answer
    rows: list[int]  # and with which row

    def logprobs(self, logits: Logits) -> Tensor:
        """Return log softmax(logits / temperature) over each read's allowed ids, in float32."""
        scores = logits([read.slot for read in self.reads], self.columns).float()
        temperatures = [max(read.temperature, COLDEST) for read in self.reads]
        if set(temperatures) != {1.0}:
            scores = scores / scores.new_tensor(temperatures)[:, None]
        if self.columns:
            allowed = [set(read.allowed or ()) for read in self.reads]
            banned = [[token not in ids for token in self.columns] for ids in allowed]
            scores = scores.masked_fill(torch.tensor(banned, device=scores.device), NEVER)
        return scores.log_softmax(-1)

    def pick(self, logprobs: Tensor, tokens: Sequence[Ids], width: int) -> Tensor:
        """Return a row for each member, with the log-probs of its tokens."""
        column = self.columns.index if self.columns else int
        places = [
            [row * logprobs.shape[1] + column(token) for token in ids] + [-1] * (width - len(ids))
            for row, ids in zip(self.rows, tokens, strict=True)
        ]
        index = torch.tensor(places, device=logprobs.device)
        picked = logprobs.flatten().index_select(0, index.clamp(min=0).flatten())
        return picked.view_as(index).masked_fill(index < 0, NEVER)


def chunks(reads: Sequence[Read]) -> Iterator[Chunk]:
    """Merge equal reads, and keep those with a few allowed ids apart from those with all."""
    askers: dict[Read, list[int]] = {}
    for index, read in enumerate(reads):
        askers.setdefault(read, []).append(index)
    for free in (True, False):
        kind = [read for read in askers if (read.allowed is None) == free]
        for start in range(0, len(kind), CHUNK):
            part = kind[start : start + CHUNK]
            yield Chunk(
                part,
                sorted({token for read in part for token in read.allowed or ()}) or None,
                members=[index for read in part for index in askers[read]],
                rows=[row for row, read in enumerate(part) for _ in askers[read]],
            )


def score(logits: Logits, reads: Sequence[Read], tokens: Sequence[Ids], width: int = 1) -> Tensor:
    """Return a row for each read: its entropy, its mean log-prob, and its tokens' log-probs.

    The mean is over the allowed ids, and is 0 for free text. Tokens are padded to `width` with
    impossible ones. A chunk's logits are made again in the backward pass, which bounds memory.
    """

    def of_chunk(chunk: Chunk) -> Tensor:
        logprobs = chunk.logprobs(logits)
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        mean = torch.zeros_like(entropy)
        if chunk.columns:
            allowed = logprobs > NEVER / 2
            mean = logprobs.where(allowed, 0).sum(-1) / allowed.sum(-1)
        of_reads = select(torch.stack([entropy, mean], 1), chunk.rows)
        picked = chunk.pick(logprobs, [tokens[index] for index in chunk.members], width)
        return torch.cat([of_reads, picked], 1)

    parts = list(chunks(reads))
    results = torch.cat([recomputed(of_chunk, chunk) for chunk in parts])
    members = [index for chunk in parts for index in chunk.members]
    return select(results, sorted(range(len(members)), key=members.__getitem__))


def likeliest(logits: Logits, reads: Sequence[Read], k: int) -> list[Ids]:
    """Return each read's `k` likeliest ids, or all of them if it allows fewer."""
    found: dict[int, Ids] = {}
    for chunk in chunks(reads):
        logprobs = chunk.logprobs(logits)
        best = logprobs.topk(min(k, logprobs.shape[1])).indices.tolist()
        for member, row in zip(chunk.members, chunk.rows, strict=True):
            ids = [chunk.columns[c] for c in best[row]] if chunk.columns else best[row]
            found[member] = tuple(ids[: len(reads[member].allowed or ids)])
    return [found[member] for member in range(len(reads))]


def select(values: Tensor, rows: Sequence[int]) -> Tensor:
    """Return `values[rows]`. Unlike indexing, its gradient on a CPU is the same in every run."""
    return values.index_select(0, torch.tensor(rows, dtype=torch.long, device=values.device))
