"""Log-probs of given actions, with gradients: the engine's learning half."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from perstep.engine.logits import Logits, Read, score, select
from perstep.engine.network import Network, lookup
from perstep.engine.tree import Ids, Tree, packs

CPU_PACK = 512  # keeps a CPU busy; a larger pack takes more memory and is no faster
STRETCH = 2  # a pass without gradient keeps no activations, and so has room for this much more


class Request(NamedTuple):
    """An action to score after a context. `allowed` has the permitted ids at each of its tokens."""

    context: Ids
    action: Ids
    allowed: tuple[Ids, ...] | None = None
    temperature: float = 1.0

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
        decisions = [request.decisions() for request in requests]
        starts = [0, *accumulate(map(len, decisions))]
        for tree, paths in self._trees(requests, decisions):
            reads, tokens, places = [], [], list[int]()
            valued, value_places = list[tuple[int, int]](), list[int]()
            for member, path in paths.items():
                context, action, allowed, temperature = request = requests[member]
                slots = [path[len(context) + i - 1] for i in decisions[member]]
                if isinstance(request, ValueRequest):
                    valued += [(slot, request.output) for slot in slots]
                    value_places += range(starts[member], starts[member + 1])
                    continue
                for i, slot in zip(decisions[member], slots, strict=True):
                    reads.append(Read(slot, allowed[i] if allowed else None, temperature))
                    tokens.append(action[i])
                places += range(starts[member], starts[member + 1])
            self.computed += len(tree)
            logits, values = self._forward(tree, reads, valued)
            columns = score(logits, reads, tokens) if reads else values.new_zeros(3, 0)
            logprobs, entropy, mean = pad(columns, (0, len(values)))
            rows = torch.tensor(places + value_places, device=self.network.device)
            yield Scores(rows, logprobs, entropy, mean, pad(values, (len(reads), 0)))

    def logprobs(self, requests: Sequence[Request]) -> Tensor:
        """Return the log-prob of every decision, in order and without a gradient."""
        return self._gathered(requests, lambda scores: scores.logprobs)

    def entropies(self, requests: Sequence[Request]) -> Tensor:
        """Return the entropy at every decision, in order and without a gradient."""
        return self._gathered(requests, lambda scores: scores.entropy)

    def values(self, requests: Sequence[Request]) -> Tensor:
        """Return the value before every decision, in order and without a gradient."""
        return self._gathered(requests, lambda scores: scores.values)

    @torch.no_grad()
    def _gathered(self, requests: Sequence[Request], column: Callable[[Scores], Tensor]) -> Tensor:
        result = torch.empty(sum(len(r.decisions()) for r in requests), device=self.network.device)
        for scores in self.packs(requests):
            result[scores.places] = column(scores)
        return result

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
        budget = 0 if self.network.obstacle else self.pack_tokens
        enough = CPU_PACK if self.network.device.type == "cpu" else self.pack_tokens
        stretch = 0 if self.network.obstacle or torch.is_grad_enabled() else STRETCH
        for tree, paths in packs(list(shared.values()), budget, enough, stretch):
            yield tree, {members[i]: path for i, path in paths.items()}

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
