"""Scoring on several processes, with the gradient that one would get.

The leader holds the batch, the losses and the optimiser. It deals packs out a round at a time, and
gets their scores back. In the backward pass each follower is sent the gradient of the loss by its
scores. So followers know no objective, and any objective works on any number of them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from perstep.core.errors import InputError
from perstep.engine.core import Engine
from perstep.engine.fitting import Result
from perstep.engine.packing import Limits, ScoreRequest, balanced, cut
from perstep.engine.scheduler import Sampler
from perstep.engine.scoring import Reading, Scorer
from perstep.engine.trunks import Trunk

_IDLE = ScoreRequest((0,), (0,))  # a sharded model needs every process in every pass


def shard(model: nn.Module, device: torch.device) -> None:
    """Split the frozen weights of each layer among the processes (FSDP). The rest are copied."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    layers = [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    if not layers:
        raise InputError("compute.shard finds no layers in this model")
    for layer in layers:
        learned = {weight for weight in layer.parameters() if weight.requires_grad}
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=learned)
    model.to(device)  # each layer's shard is there already


@contextmanager
def leading(engines: Mapping[str, Engine]) -> Iterator[None]:
    """Within this block, these engines score on all the processes. The others must `follow`."""
    for name, engine in engines.items():
        if not engine.has_words:
            raise InputError("a diffusion model learns in one process: leave compute.learners at 0")
        sharded = any(isinstance(part, FSDPModule) for part in engine.network.model.modules())
        engine.scorer = _Leader(name, _Member(engine), sharded)
        if sharded:
            engine.sampler = _NoSampler(engine.sampler.cache)
    try:
        yield
    finally:
        _scattered([None] * dist.get_world_size())


def follow(engines: Mapping[str, Engine]) -> None:
    """Do as the leader says, until it is done."""
    members = {name: _Member(engine) for name, engine in engines.items()}
    while order := _scattered(None):
        name, method, arguments = order
        getattr(members[name], method)(*arguments)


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
        used = torch.tensor([float(weight.grad is not None) for weight in self._weights])
        dist.all_reduce(used)
        for weight in (w for w, count in zip(self._weights, used.tolist(), strict=True) if count):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.reduce(gradient, 0)
            weight.grad = None if dist.get_rank() else gradient
        dist.reduce(self._head.seen, 0)
        if dist.get_rank():
            self._head.seen.zero_()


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


def _scattered(orders: list[Any] | None) -> Any:
    """Return this process's order. The leader gives one for each."""
    own: list[Any] = [None]
    dist.scatter_object_list(own, orders)
    return own[0]
