"""Log-probs of given actions, with gradients: the engine's learning half."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from perstep.core.console import progress
from perstep.engine import budget
from perstep.engine.fitting import Fitting, Result
from perstep.engine.logits import Logits, likeliest, score, select
from perstep.engine.network import Network, lookup
from perstep.engine.packing import Limits, Pack, ScoreRequest, ValueRequest, cut, needed
from perstep.engine.tree import Ids, Tree
from perstep.engine.trunks import Trunk

PACK, GPU_PACK = 2048, 16_384  # the most tokens that are gathered, where that is not set
CPU_PACK = 512  # keeps a CPU busy; a larger pack takes more memory and is no faster
RECURRENT_CHUNK = 64  # tokens, to which a recurrent layer pads each branch
LONG_WORK = 20_000  # tokens, before any are shared, above which a pass shows its progress
STRETCH = 1.25  # a pack may be this much larger than its longest sequence, to hold its branches
STRETCH_UNLEARNED = 2  # a pass without gradient keeps no activations

Reading: TypeAlias = Callable[[Trunk, Pack], Tensor]
"""Computes what a trunk lacks of a pack, and gives a row for each of the pack's places."""


class Scores(NamedTuple):
    """One pack's results. `places` counts along the decisions of all requests, in their order."""

    places: Tensor
    logprobs: Tensor
    entropy: Tensor
    mean_logprob: Tensor  # over the allowed ids; 0 for free text
    values: Tensor  # of a `ValueRequest`, whose other scores are 0
    among: Tensor  # a row for each decision, padded with impossible ids to the longest of all


class Scorer:
    """Scores requests a pack at a time, and counts the tokens that it computes."""

    def __init__(
        self, network: Network, pack_tokens: int | None = None, checkpointing: bool | None = None
    ) -> None:
        self.network = network
        self.fitting = Fitting(network, pack_tokens, checkpointing)
        self.computed = 0

    def packs(self, requests: Sequence[ScoreRequest]) -> Iterator[Scores]:
        """Yield the scores of each pack. A request lies whole in one, and equal ones stay apart.

        Call `backward` on each pack's loss before taking the next, and memory holds one pack.
        """
        width = max((len(ids) for request in requests for ids in request.among or ()), default=0)
        for places, table in self._watched(requests, partial(_scores, width)):
            value, entropy, mean, logprob = table[:, :4].unbind(1)
            index = torch.tensor(places, device=self.network.device)
            yield Scores(index, logprob, entropy, mean, value, table[:, 4:])

    def retrying(self, work: Callable[[], Result]) -> Result:
        """Do some scoring, and start it over in smaller passes if the device runs out of memory."""
        return self.fitting.retrying(work)

    def sum_gradients(self) -> None:
        """Collect the gradients of the packs so far. In one process, they are here already."""

    @torch.no_grad()
    def whole(self, requests: Sequence[ScoreRequest]) -> Scores:
        """Return the scores of every decision, in order and without a gradient."""
        nothing = torch.empty(0, device=self.network.device)
        packs = self.retrying(lambda: [*self.packs(requests)])
        packs = packs or [Scores(nothing.long(), *[nothing] * 5)]
        places, *columns = map(torch.cat, zip(*packs, strict=True))
        return Scores(*(column[places.argsort()] for column in (places, *columns)))

    def logprobs(self, requests: Sequence[ScoreRequest]) -> Tensor:
        return self.whole(requests).logprobs

    def entropies(self, requests: Sequence[ScoreRequest]) -> Tensor:
        return self.whole(requests).entropy

    def values(self, requests: Sequence[ScoreRequest]) -> Tensor:
        return self.whole(requests).values

    @torch.no_grad()
    def likeliest(self, requests: Sequence[ScoreRequest], k: int) -> list[Ids]:
        """Return the `k` likeliest ids at every decision, in order."""
        found: dict[int, Ids] = {}
        read = partial(_likeliest, k)
        for places, table in self.retrying(lambda: [*self._watched(requests, read)]):
            rows = (tuple(token for token in row if token >= 0) for row in table.tolist())
            found.update(zip(places, rows, strict=True))
        return [found[place] for place in range(len(found))]

    @torch.no_grad()
    def hidden_states(self, sequences: Sequence[Ids]) -> Tensor:
        """Return the last layer's state at the end of each sequence."""
        requests = [ValueRequest(ids, (0,)) for ids in sequences]
        places, tables = zip(
            *self.retrying(lambda: [*self._watched(requests, _states)]), strict=True
        )
        return torch.cat(tables)[torch.tensor([place for own in places for place in own]).argsort()]

    def _watched(
        self, requests: Sequence[ScoreRequest], read: Reading
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Keep to any budget, and show the progress of a long pass."""
        budget.reading(self.network, map(needed, requests))
        is_long = sum(len(request.context) for request in requests) > LONG_WORK
        total = sum(len(request.decisions()) for request in requests)
        with progress("scoring: tokens", total, is_long) as advance:
            for places, table in self._tables(requests, read):
                yield places, table
                for _ in places if is_long else ():
                    advance()

    def _tables(
        self, requests: Sequence[ScoreRequest], read: Reading
    ) -> Iterator[tuple[list[int], Tensor]]:
        size = self._pass_tokens(requests, can_cut=not self.network.obstacle)
        packs, trunk = list(cut(requests, self._limits(size))), Trunk(self.network, size)
        trees = [Tree() if self.network.obstacle else pack.tree for pack in packs]
        for place, grown in enumerate(trunk.under(trees)):
            pack = packs[place]
            self.computed += grown + len(pack.tree) - trunk.length
            yield pack.places, read(trunk, pack)

    def _pass_tokens(self, requests: Sequence[ScoreRequest], can_cut: bool) -> int:
        longest = max((len(r.context) + len(r.action) for r in requests), default=0)
        return self.fitting.pass_tokens(longest, can_cut)

    def _limits(self, pass_tokens: int) -> Limits:
        network, is_cpu = self.network, self.network.device.type == "cpu"
        most = self.fitting.pack_tokens or (PACK if is_cpu or network.obstacle else GPU_PACK)
        size = min(pass_tokens, most)
        stretch = STRETCH if torch.is_grad_enabled() else STRETCH_UNLEARNED
        enough = CPU_PACK if is_cpu else size
        branch_cost = RECURRENT_CHUNK if network.sizes.state else 0
        return Limits(
            network.stable_length, size, enough, stretch, branch_cost, not network.obstacle
        )


def _scores(width: int, trunk: Trunk, pack: Pack) -> Tensor:
    """The columns are the value, and then those of `score`."""
    logits, hidden = _forward(trunk, pack)
    tables = [pad(score(logits, pack.reads, pack.tokens, 1 + width), (1, 0))] if pack.reads else []
    if pack.valued:
        outputs = trunk.network.value_head(select(hidden, [slot for slot, _ in pack.valued]))
        places = [row * outputs.shape[1] + output for row, (_, output) in enumerate(pack.valued)]
        tables.append(pad(select(outputs.flatten(), places)[:, None], (0, 3 + width)))
    return torch.cat(tables)


def _likeliest(k: int, trunk: Trunk, pack: Pack) -> Tensor:
    rows, device = likeliest(_forward(trunk, pack)[0], pack.reads, k), trunk.network.device
    return torch.tensor([[*ids, *[-1] * (k - len(ids))] for ids in rows], device=device)


def _states(trunk: Trunk, pack: Pack) -> Tensor:
    return select(_forward(trunk, pack)[1], [slot for slot, _ in pack.valued])


def _forward(trunk: Trunk, pack: Pack) -> tuple[Logits, Tensor]:
    """Return the logits, and the last hidden states if the value head needs them."""
    if not (network := trunk.network).obstacle:
        hidden = trunk.hidden(pack.tree)
        return network.head(hidden), hidden
    rows, depths, is_valued = pack.tree.rows(), pack.tree.depths, bool(pack.valued)
    owners = [row for row, tokens in enumerate(rows) for _ in tokens]
    keep = sorted({depths[read.slot] for read in pack.reads}) or [0]
    output = network.flat(rows, keep, use_cache=False, output_hidden_states=is_valued)
    columns = {depth: column for column, depth in enumerate(keep)}
    places = {r.slot: owners[r.slot] * len(keep) + columns[depths[r.slot]] for r in pack.reads}
    logits = lookup(output.logits.flatten(0, 1), places)
    if not is_valued:
        return logits, torch.empty(0)
    padded = output.hidden_states[-1]
    return logits, torch.cat([own[: len(row)] for own, row in zip(padded, rows, strict=True)])
