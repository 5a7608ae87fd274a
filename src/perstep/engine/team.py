"""Scoring on several processes, with the gradient that one would get.

The leader holds the batch, the losses and the optimiser. It deals packs out a round at a time, and
gets their scores back. In the backward pass each follower is sent the gradient of the loss by its
scores. So followers know no objective, and any objective works on any number of them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch import distributed as dist

from perstep.core.errors import InputError
from perstep.engine import fsdp
from perstep.engine.core import Engine
from perstep.engine.fitting import Result
from perstep.engine.packing import Limits, ScoreRequest, balanced, cut
from perstep.engine.scheduler import Sampler
from perstep.engine.scoring import Reading, Scorer
from perstep.engine.sharding import ShardedEngine
from perstep.engine.trunks import Trunk

_IDLE = ScoreRequest((0,), (0,))  # a sharded model needs every process in every pass


@contextmanager
def leading(engines: Mapping[str, Engine]) -> Iterator[None]:
    """Within this block, these engines score on all the processes. The others must `follow`."""
    for name, engine in engines.items():
        if not engine.has_words:
            raise InputError("a diffusion model learns in one process: leave compute.learners at 0")
        sharded = isinstance(engine, ShardedEngine)
        engine.scorer = leader = _Leader(name, _member(engine), sharded)
        if isinstance(engine, ShardedEngine):
            engine.announce = leader.announce
            engine.sampler = _NoSampler(engine.sampler.cache)
    try:
        yield
    finally:
        _scattered([None] * dist.get_world_size())


def follow(engines: Mapping[str, Engine]) -> None:
    """Do as the leader says, until it is done."""
    members = {name: _member(engine) for name, engine in engines.items()}
    while order := _scattered(None):
        name, method, arguments = order
        attrgetter(method)(members[name])(*arguments)


class _Plan(NamedTuple):
    """How a pack is to be scored, which the leader decides for all."""

    learns: bool
    pass_tokens: int
    checkpoints: bool


class _Member:
    """What every process does with one model. All of them call each method together."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._head = engine.network.value_head
        self._weights = [*engine.weights.values(), self._head.weight]
        self._table = torch.empty(0)  # the latest scores that have a graph

    @torch.no_grad()
    def take_weights(self) -> None:
        for tensor in (*self._weights, self._head.moments):
            dist.broadcast(tensor.data, 0)
        if dist.get_rank():
            torch.autograd.graph.increment_version(self._weights)

    def forward(self, requests: Sequence[ScoreRequest], read: Reading, plan: _Plan) -> list[Tensor]:
        """Score one pack. The leader gets every process's table, and its own keeps its graph."""
        network, table = self.engine.network, torch.empty(0)
        if plan.checkpoints:
            network.checkpoint_layers()
        limits = Limits(network.stable_length, shares=not network.obstacle)
        with torch.set_grad_enabled(plan.learns):
            for pack in cut(requests, limits):  # one, or none if idle
                table = read(Trunk(network, plan.pass_tokens), pack)
        tables: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(table.detach().cpu(), None if dist.get_rank() else tables)
        self._table = table if plan.learns and dist.get_rank() else self._table
        return [table, *tables[1:]]

    def backward(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._table.backward(gradient.to(self._table.device))
            self._table = torch.empty(0)

    def give_gradients(self) -> None:
        """Sum them on the leader. A weight that no pack used keeps none, so Adam leaves it be."""
        for weight in compress(self._weights, _in_any([w.grad is not None for w in self._weights])):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.reduce(gradient, 0)
            weight.grad = None if dist.get_rank() else gradient
        dist.reduce(self._head.seen, 0)
        if dist.get_rank():
            self._head.seen.zero_()


class _ShardedMember(_Member):
    """Only the value head is copied. FSDP sums the other gradients, in each backward pass."""

    engine: ShardedEngine

    def __init__(self, engine: ShardedEngine) -> None:
        super().__init__(engine)
        self._weights = [self._head.weight]
        self._is_idle = False
        self._used: set[str] = set()  # the weights that this process's packs have reached

    def forward(self, requests: Sequence[ScoreRequest], read: Reading, plan: _Plan) -> list[Tensor]:
        if plan.learns:
            self._note_used()
            self._is_idle = list(requests) == [_IDLE]
        root = self.engine.root
        return super().forward(requests, lambda *given: root(partial(read, *given)), plan)

    def give_gradients(self) -> None:
        """Hand each process's part of the sum to its optimiser."""
        super().give_gradients()
        self._note_used()
        weights = self.engine.weights
        for name, is_used in zip(weights, _in_any([n in self._used for n in weights]), strict=True):
            split = self.engine.split[name]
            if is_used and split.grad is not None:
                weights[name].grad = fsdp.local(split.grad)
            split.grad = None
        self._used.clear()

    def _note_used(self) -> None:
        if not self._is_idle:
            self._used |= self.engine.root.reached
        self.engine.root.reached.clear()


def _member(engine: Engine) -> _Member:
    return _ShardedMember(engine) if isinstance(engine, ShardedEngine) else _Member(engine)


class _Leader(Scorer):
    def __init__(self, name: str, member: _Member, sharded: bool) -> None:
        super().__init__(member.engine.network)
        self.fitting = member.engine.scorer.fitting
        self._name, self._member, self._sharded = name, member, sharded
        self._size = dist.get_world_size()
        self._sent: object = None  # the stamp of the weights that the followers have

    def retrying(self, work: Callable[[], Result]) -> Result:
        """The others may be in the middle of a round, so nothing can start over."""
        return work()

    def sum_gradients(self) -> None:
        self.tell("give_gradients", [()] * self._size)

    def tell(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Any:
        """Have each process call a method of its `_Member`, with the arguments for its rank."""
        _scattered([(self._name, method, own) for own in arguments])
        return getattr(self._member, method)(*arguments[0])

    def announce(self, method: str, *arguments: Any) -> None:
        """Have the followers call a method of their engine, as the leader is about to."""
        _scattered([(self._name, f"engine.{method}", arguments)] * self._size)

    def _tables(
        self, requests: Sequence[ScoreRequest], read: Reading
    ) -> Iterator[tuple[list[int], Tensor]]:
        can_cut = not (self._sharded or self.network.obstacle)  # shards need equally many passes
        size, device = self._pass_tokens(requests, can_cut), self.network.device
        packs = balanced(requests, self._limits(size), self._size)
        plan = _Plan(
            torch.is_grad_enabled(), size if can_cut else sys.maxsize, self.network.checkpoints
        )
        for start in range(0, len(packs), self._size):
            dealt = packs[start : start + self._size]
            asked = [[requests[member] for member in pack.members] for pack in dealt]
            asked += [[_IDLE] * self._sharded] * (self._size - len(dealt))
            if (stamp := self._member.engine.stamp) != self._sent:
                self.tell("take_weights", [()] * self._size)
                self._sent = stamp
            own, *others = self.tell("forward", [(some, read, plan) for some in asked])
            join: Callable[..., Tensor] = _Joined.apply
            table = join(own, [other.to(device) for other in others], self)
            places = [place for pack in dealt for place in pack.places]
            self.computed += sum(len(pack.tree) for pack in dealt)
            yield places, table[: len(places)]


class _Joined(torch.autograd.Function):
    """Puts the followers' tables after the leader's, and sends each its part of the gradient."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, others: list[Tensor], leader: _Leader) -> Tensor:
        ctx.sizes, ctx.leader = [len(own), *map(len, others)], leader
        return torch.cat([own, *filter(len, others)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        own, *others = gradient.split(ctx.sizes)
        parts = [None, *(part.cpu().clone() if len(part) else None for part in others)]
        ctx.leader.tell("backward", [(part,) for part in parts])
        return own, None, None


class _NoSampler(Sampler):
    def step(self, new: Any = ()) -> NoReturn:
        raise InputError(
            "this method samples from the model that learns, outside plain play, "
            "which a sharded model cannot do: leave compute.shard off"
        )


def _in_any(flags: list[bool]) -> list[bool]:
    """Say of each flag whether any process has set it. Beside NCCL, the group has gloo for this."""
    counts = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(counts)
    return [count > 0 for count in counts.tolist()]


def _scattered(orders: list[Any] | None) -> Any:
    """Return this process's order. The leader gives one for each."""
    own: list[Any] = [None]
    dist.scatter_object_list(own, orders)
    return own[0]
