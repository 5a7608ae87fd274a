"""Log-probs of given actions, with gradients: the engine's learning half."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from perstep.console import progress
from perstep.engine import budget
from perstep.engine.logits import Logits, Read, likeliest, score, select
from perstep.engine.network import Network, lookup
from perstep.engine.tree import Ids, Tree, packs

CPU_PACK = 512  # keeps a CPU busy; a larger pack takes more memory and is no faster
LONG_WORK = 20_000  # tokens, before any are shared, above which a pass shows its progress
STRETCH = 1.25  # a pack may be this much larger than its longest sequence, to hold its branches
STRETCH_UNLEARNED = 2  # a pass without gradient keeps no activations


class Request(NamedTuple):
    """An action to score after a context. `allowed` has the permitted ids at each of its tokens.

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
        return [i for i in range(len(self.action)) if not self.allowed or len(self.allowed[i]) > 1]


class ValueRequest(Request):
    """Asks for the value head's output before each token of the action, and for no log-probs."""

    output = 0


class SecondValueRequest(ValueRequest):
    """Asks for the second output of a head that has two."""

    output = 1


class Scores(NamedTuple):
    """One pack's results. `places` counts along the decisions of all requests, in their order."""

    places: Tensor
    logprobs: Tensor
    entropy: Tensor
    mean_logprob: Tensor  # over the allowed ids; 0 for free text
    values: Tensor  # of a `ValueRequest`, whose other scores are 0
    among: Tensor  # a row for each decision, padded with impossible ids to the longest of all


class _Pack(NamedTuple):
    places: list[int]  # those of the reads, and then those of the values
    reads: list[Read]
    tokens: list[Ids]  # for each read, the one that was taken and then `among`
    logits: Logits
    values: Tensor


class Scorer:
    """Scores requests a pack at a time, and counts the tokens that it computes."""

    def __init__(self, network: Network, pack_tokens: int) -> None:
        self.network = network
        self.pack_tokens = pack_tokens
        self.computed = 0

    def packs(self, requests: Sequence[Request]) -> Iterator[Scores]:
        """Yield the scores of each pack. A request lies whole in one, and equal ones stay apart.

        Call `backward` on each pack's loss before taking the next, and memory holds one pack.
        """
        width = max((len(ids) for request in requests for ids in request.among or ()), default=0)
        for places, reads, tokens, logits, values in self._computed(requests):
            rows = (
                score(logits, reads, tokens, 1 + width) if reads else values.new_zeros(0, 3 + width)
            )
            rows, values = pad(rows, (0, 0, 0, len(values))), pad(values, (len(reads), 0))
            index = torch.tensor(places, device=self.network.device)
            yield Scores(index, rows[:, 2], rows[:, 0], rows[:, 1], values, rows[:, 3:])

    @torch.no_grad()
    def whole(self, requests: Sequence[Request]) -> Scores:
        """Return the scores of every decision, in order and without a gradient."""
        nothing = torch.empty(0, device=self.network.device)
        packs = [*self.packs(requests)] or [Scores(nothing.long(), *[nothing] * 5)]
        places, *columns = map(torch.cat, zip(*packs, strict=True))
        return Scores(*(column[places.argsort()] for column in (places, *columns)))

    def logprobs(self, requests: Sequence[Request]) -> Tensor:
        return self.whole(requests).logprobs

    def entropies(self, requests: Sequence[Request]) -> Tensor:
        return self.whole(requests).entropy

    def values(self, requests: Sequence[Request]) -> Tensor:
        return self.whole(requests).values

    @torch.no_grad()
    def likeliest(self, requests: Sequence[Request], k: int) -> list[Ids]:
        """Return the `k` likeliest ids at every decision, in order."""
        found: dict[int, Ids] = {}
        for pack in self._computed(requests):
            found.update(zip(pack.places, likeliest(pack.logits, pack.reads, k), strict=True))
        return [found[place] for place in range(len(found))]

    def _computed(self, requests: Sequence[Request]) -> Iterator[_Pack]:
        decisions = [request.decisions() for request in requests]
        starts = [0, *accumulate(map(len, decisions))]
        read = (
            r.context + r.action[: d[-1]] for r, d in zip(requests, decisions, strict=True) if d
        )
        budget.reading(self.network, read)
        for tree, paths in self._trees(requests, decisions):
            reads, tokens, places = [], [], list[int]()
            valued, value_places = list[tuple[int, int]](), list[int]()
            for member, path in paths.items():
                context, action, allowed, temperature, among = request = requests[member]
                slots = [path[len(context) + i - 1] for i in decisions[member]]
                if isinstance(request, ValueRequest):
                    valued += [(slot, request.output) for slot in slots]
                    value_places += range(starts[member], starts[member + 1])
                    continue
                for n, (i, slot) in enumerate(zip(decisions[member], slots, strict=True)):
                    reads.append(Read(slot, allowed[i] if allowed else None, temperature))
                    tokens.append((action[i], *(among[n] if among else ())))
                places += range(starts[member], starts[member + 1])
            self.computed += len(tree)
            yield _Pack(places + value_places, reads, tokens, *self._forward(tree, reads, valued))

    def _trees(
        self, requests: Sequence[Request], decisions: Sequence[list[int]]
    ) -> Iterator[tuple[Tree, dict[int, list[int]]]]:
        """Yield trees that hold each request up to its last decision. Flat ones are chains."""
        shared: dict[int, Ids] = {}
        for member, (context, action, *_) in enumerate(requests):
            if not context:
                raise ValueError("an action cannot be scored after an empty context")
            if not decisions[member]:
                continue
            if len(context) + len(action) <= self.network.stable_length:
                shared[member] = context + action[: decisions[member][-1]]
            else:
                alone = Tree()
                yield alone, {member: alone.insert(context + action)}
        members = list(shared)
        most = 0 if self.network.obstacle else self.pack_tokens
        enough = CPU_PACK if self.network.device.type == "cpu" else self.pack_tokens
        stretch = STRETCH if torch.is_grad_enabled() else STRETCH_UNLEARNED
        stretch = 0 if self.network.obstacle else stretch
        is_long = sum(map(len, shared.values())) > LONG_WORK
        with progress("scoring: steps", len(shared), is_long) as advance:
            for tree, paths in packs(list(shared.values()), most, enough, stretch):
                yield tree, {members[i]: path for i, path in paths.items()}
                for _ in paths:
                    advance()

    def _forward(
        self, tree: Tree, reads: Sequence[Read], valued: Sequence[tuple[int, int]]
    ) -> tuple[Logits, Tensor]:
        """Return the logits for `reads`, and the value for each slot and output in `valued`."""
        network = self.network
        if network.obstacle:
            keep = sorted({read.slot for read in reads})
            output = network.flat(
                [tree.tokens], keep or [0], use_cache=False, output_hidden_states=bool(valued)
            )
            logits = lookup(output.logits.squeeze(0), {slot: row for row, slot in enumerate(keep)})
            hidden = output.hidden_states[-1].squeeze(0) if valued else torch.empty(0)
        else:
            hidden = network.hidden(tree, tree.take_runs())
            logits = network.head(hidden)
        if not valued:
            return logits, torch.empty(0, device=network.device)
        values = network.value_head(select(hidden, [slot for slot, _ in valued]))
        places = [row * values.shape[1] + output for row, (_, output) in enumerate(valued)]
        return logits, select(values.flatten(), places)
