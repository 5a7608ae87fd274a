"""An action that is being written, and the drawing of its tokens."""

import math
from asyncio import Future
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from perstep.engine.batching import Seat
from perstep.engine.logits import Logits, Read, chunks, select
from perstep.engine.tree import Ids


def continuations(choices: Sequence[Ids], start: Ids) -> Ids:
    """Return the ids with which some choice goes on after `start`."""
    n = len(start)
    return tuple(sorted({ids[n] for ids in choices if len(ids) > n and ids[:n] == start}))


@dataclass(eq=False)
class Sample:
    """An action being written after `context`: free until `ends`, or one of `choices`.

    No choice may be the start of another. Choices are never cut at `max_tokens`. `top_p`
    narrows the draws of free text, whose `logprobs` are still those of the whole distribution.
    """

    context: Ids
    seed: tuple[int, ...]
    max_tokens: int
    temperature: float = 1.0
    ends: Callable[[Ids], bool] = lambda action: False
    choices: Sequence[Ids] | None = None
    top_p: float = 1.0

    action: Ids = ()
    logprobs: list[float] = field(default_factory=list)
    allowed: list[Ids] = field(default_factory=list)
    done: bool = False
    cut: bool = False
    seat: Seat = field(default_factory=Seat)
    written: Future[None] | None = None  # for which a batcher's caller waits

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.seed)
        if self.choices:
            self.max_tokens = max(map(len, self.choices))
        self._skip_forced()

    def next_ids(self) -> Ids | None:
        """Return the ids that may come next, or None for any."""
        return None if self.choices is None else continuations(self.choices, self.action)

    def append(self, token: int, logprob: float) -> None:
        if allowed := self.next_ids():
            self.allowed.append(allowed)
        self.action += (token,)
        self.logprobs.append(logprob)
        if self.choices is None:
            ended = self.ends(self.action)
            self.cut = not ended and len(self.action) >= self.max_tokens
            self.done = ended or self.cut
        self._skip_forced()

    def abandon(self) -> None:
        """Have it leave the batch at its next token."""
        self.max_tokens = 0

    def choose(self, logprobs: Mapping[int, float]) -> None:
        """Draw one of the ids that may come next, by argmax(log p + Gumbel noise)."""
        token = max(self.next_ids() or (), key=lambda t: logprobs[t] + self.rng.gumbel())
        self.append(token, logprobs[token])

    def _skip_forced(self) -> None:
        """Write the tokens that the choices leave no doubt about, without asking the model."""
        while (allowed := self.next_ids()) and len(allowed) == 1:
            self.allowed.append(allowed)
            self.action += allowed
            self.logprobs.append(0.0)
        self.done |= allowed == ()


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
    if columns is None:
        rngs, masses = [s.rng for s in samples], [s.top_p for s in samples]
        if min(masses) < 1:
            tokens = _draw_free(_nucleus(select(table, rows), masses), range(len(rows)), rngs)
        else:
            tokens = _draw_free(table, rows, rngs)
        for sample, token, logprob in zip(
            samples, tokens, table[rows, tokens].tolist(), strict=True
        ):
            sample.append(token, logprob)
        return
    values = table.tolist()
    for sample, row in zip(samples, rows, strict=True):
        sample.choose(dict(zip(columns, values[row], strict=True)))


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
