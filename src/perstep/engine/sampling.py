"""An action that is being written, and the drawing of its tokens."""

import math
from asyncio import Future
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from perstep.engine.batching import Seat
from perstep.engine.grammar import Matcher
from perstep.engine.logits import COLDEST, NEVER, Logits, Read, chunks, select
from perstep.engine.tree import Ids


def continuations(choices: Sequence[Ids], start: Ids) -> Ids:
    """Return the ids with which some choice goes on after `start`."""
    n = len(start)
    return tuple(sorted({ids[n] for ids in choices if len(ids) > n and ids[:n] == start}))


class Odds(NamedTuple):
    """A token's log-prob and the likeliest ids', among those that were allowed, untempered."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


@dataclass(eq=False)
class Sample:
    """An action being written after `context`: free until `ends`, or one of `choices`.

    No choice may be the start of another. Choices are never cut at `max_tokens`. `top_p`
    narrows the draws of free text, whose `logprobs` are still those of the whole distribution.

    Under a `grammar`, a token with few allowed ids is drawn and recorded as one of a choice is.
    Where the ids are too many to list, `allowed` has none, and the mask narrows the draw as `top_p`
    does. If the grammar meets an error, the sample is done. With `top`, each token gets its `odds`.
    """

    context: Ids
    seed: tuple[int, ...]
    max_tokens: int
    temperature: float = 1.0
    ends: Callable[[Ids], bool] = lambda action: False
    choices: Sequence[Ids] | None = None
    top_p: float = 1.0
    grammar: Matcher | None = None
    top: int | None = None
    odds: list[Odds] = field(default_factory=list)

    action: Ids = ()
    logprobs: list[float] = field(default_factory=list)
    allowed: list[Ids] = field(default_factory=list)
    done: bool = False
    cut: bool = False
    seat: Seat = field(default_factory=Seat)
    written: Future[None] | None = None  # for which a batcher's caller waits

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.seed)
        self.row: tuple[Tensor, list[int] | None] | None = None  # of the next draw, and its ids
        if self.choices:
            self.max_tokens = max(map(len, self.choices))
        self._skip_forced()

    def next_ids(self) -> Ids | None:
        """Return the ids that may come next, or None for any or for many."""
        if self.grammar:
            return self.grammar.few
        return None if self.choices is None else continuations(self.choices, self.action)

    def append(self, token: int, logprob: float) -> None:
        self._add(token, logprob)
        self._skip_forced()

    def abandon(self) -> None:
        """Have it leave the batch at its next token."""
        self.max_tokens = 0

    def choose(self, logprobs: Mapping[int, float]) -> None:
        """Draw one of the ids that may come next, by argmax(log p + Gumbel noise)."""
        ids = self.next_ids() or ()
        if self.grammar and self.top_p < 1:
            kept = _nucleus(torch.tensor([[logprobs[t] for t in ids]]), [self.top_p])[0].isfinite()
            ids = tuple(compress(ids, kept.tolist()))
        token = max(ids, key=lambda t: logprobs[t] + self.rng.gumbel())
        self.append(token, logprobs[token])

    def _add(self, token: int, logprob: float) -> None:
        if (allowed := self.next_ids()) or self.grammar:
            self.allowed.append(allowed or ())
        self.action += (token,)
        self.logprobs.append(logprob)
        if self.top is not None:
            self.odds.append(self._odds(token, logprob, self.top))
        if self.choices is None:
            ended = self.ends(self.action)
            self.cut = not ended and len(self.action) >= self.max_tokens
            self.done = ended or self.cut
        if self.grammar and not self.done:
            self.grammar.advance((token,))
            self.done = bool(self.grammar.error)

    def _skip_forced(self) -> None:
        """Write the tokens that are left in no doubt, without asking the model."""
        while (allowed := self.next_ids()) and len(allowed) == 1 and not self.done:
            self._add(allowed[0], 0.0)
        self.done |= allowed == ()

    def _odds(self, token: int, logprob: float, top: int) -> Odds:
        """A token that was forced, or that a server drew, comes with no row of log-probs."""
        if not self.row:
            return Odds(token, logprob, [(token, logprob)][:top])
        (tempered, ids), self.row = self.row, None
        is_banned = tempered < NEVER / 2
        row = (tempered * max(self.temperature, COLDEST)).log_softmax(-1)
        values, places = row.topk(min(top, int((~is_banned).sum())))
        best = [ids[place] for place in places.tolist()] if ids else places.tolist()
        own = row[ids.index(token) if ids else token].item()
        return Odds(token, own, list(zip(best, values.tolist(), strict=True)))


def draw(samples: Sequence[Sample], logits: Logits, slots: Sequence[int]) -> None:
    """Append to each sample a token that follows its slot."""
    reads = [Read(i, s.next_ids(), s.temperature) for i, s in zip(slots, samples, strict=True)]
    for chunk in chunks(reads):
        members = [samples[member] for member in chunk.members]
        _draw(members, chunk.logprobs(logits), chunk.rows, chunk.columns)


def _draw(samples: list[Sample], table: Tensor, rows: list[int], columns: list[int] | None) -> None:
    """Append to each sample a token drawn from its row of log-probs, with its own generator."""
    if table.isnan().any():
        raise FloatingPointError("the model's output is not a number; has training diverged?")
    narrowed, places = table, list(rows)
    if columns is None and any(sample.grammar for sample in samples):
        narrowed, places = _masked(select(table, rows), samples), list(range(len(rows)))
    for sample, place in zip(samples, places, strict=True):
        if sample.top is not None:
            sample.row = narrowed[place], columns
    if columns is None:
        rngs, masses = [s.rng for s in samples], [s.top_p for s in samples]
        if min(masses) < 1:
            tokens = _draw_free(_nucleus(select(narrowed, places), masses), range(len(rows)), rngs)
        else:
            tokens = _draw_free(narrowed, places, rngs)
        for sample, token, logprob in zip(
            samples, tokens, table[rows, tokens].tolist(), strict=True
        ):
            sample.append(token, logprob)
        return
    values = table.tolist()
    for sample, row in zip(samples, rows, strict=True):
        sample.choose(dict(zip(columns, values[row], strict=True)))


def _masked(table: Tensor, samples: list[Sample]) -> Tensor:
    """Keep each row to its sample's grammar. A model may have more outputs than there are ids."""
    banned = np.zeros(table.shape, bool)
    for row, sample in zip(banned, samples, strict=True):
        if sample.grammar:
            mask = sample.grammar.mask[: len(row)]
            row[: len(mask)], row[len(mask) :] = ~mask, True
    return table.masked_fill(torch.from_numpy(banned).to(table.device), -math.inf).log_softmax(-1)


def _nucleus(table: Tensor, masses: list[float]) -> Tensor:
    """Keep in each row the fewest tokens that have its mass. Holtzman et al. 2020."""
    ranked, order = table.sort(descending=True)
    before = ranked.exp().cumsum(-1) - ranked.exp()
    limits = table.new_tensor([mass if mass < 1 else math.inf for mass in masses])
    return table.scatter(1, order, ranked.masked_fill(before >= limits[:, None], -math.inf))


def _draw_free(table: Tensor, rows: Sequence[int], rngs: list[np.random.Generator]) -> list[int]:
    """Draw by argmax(log p + Gumbel noise): first one of sqrt(V) shelves, then a token on it.

    Rounding in the logits almost never changes an argmax, whereas it shifts every boundary of a
    cumulative sum. Two levels need 2 sqrt(V) random numbers in place of V.
    """
    side = math.isqrt(table.shape[1] - 1) + 1
    shelves = pad(table, (0, side * side - table.shape[1]), value=-math.inf).view(-1, side, side)
    noise = table.new_tensor(np.stack([rng.gumbel(size=(2, side)) for rng in rngs]))
    shelf = (select(shelves.logsumexp(-1), rows) + noise[:, 0]).argmax(-1)
    place = (shelves[list(rows), shelf] + noise[:, 1]).argmax(-1)
    tokens: list[int] = (shelf * side + place).tolist()
    return tokens
