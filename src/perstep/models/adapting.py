"""A policy that learns from the user within one conversation, and forgets it afterwards.

The update is a matrix U that the conversation owns: the output layer reads h + U h for the last
hidden state h. The model's weights are never written, so there is nothing to undo.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import dropwhile, takewhile
from typing import Annotated, Any, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

from perstep.core.episode import Episode, Message, Step, Tokens, Tool
from perstep.core.errors import InputError
from perstep.core.protocols import Act, Policy, Turn
from perstep.core.threads import on_caller
from perstep.engine.core import Engine
from perstep.engine.logits import Logits, select
from perstep.engine.network import Network
from perstep.engine.packing import Request
from perstep.engine.scoring import Scorer
from perstep.models.local import LocalPolicy

UPDATES = "updates"  # in a step's meta: how many of its conversation's updates it was drawn under
CERTAIN = -1e-5  # above this log-prob, 1 - p is mostly rounding

StepScores: TypeAlias = Callable[[Episode], Awaitable[Sequence[float | None]]]


class Adapting:
    """Before each reply, takes one step on the last, by the judge's score of how it was received.

    ROSA. An updated conversation is sampled alone, with a cache of its own.
    """

    def __init__(
        self, policy: Policy, judge: StepScores, *, beta: Annotated[float, Field(gt=0)] = 1.0
    ) -> None:
        if not isinstance(policy, LocalPolicy):
            raise InputError("an update within a conversation needs a local --model")
        self._policy, self._judge, self._beta = policy, judge, beta
        self._alone = asyncio.Lock()  # so that one such cache exists at a time

    def conversation(self, seed: int) -> AbstractContextManager[Act]:
        return self.resume(seed, ())

    @contextmanager
    def resume(self, seed: int, past: Sequence[Turn]) -> Iterator[Act]:
        turns, network = list(past), self._policy.engine.network
        update: Tensor | None = None
        judged = made = 0

        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            nonlocal update, judged, made
            for turn in turns[judged:]:
                [reward] = await self._judge(_received(turn, messages))
                if reward and (tokens := turn.step.tokens):
                    move = partial(moved, network, update, tokens, reward / self._beta)
                    if (new := await on_caller(move)) is not None:
                        update, made = new, made + 1
                judged += 1
            step = await self._reply(update, seed, turns, messages, tools, choices)
            step.meta[UPDATES] = made
            turns.append(Turn(list(messages), tools, step))
            return step

        yield act

    async def _reply(
        self, update: Tensor | None, seed: int, turns: Sequence[Turn], *prompt: Any
    ) -> Step:
        if update is None:
            with self._policy.resume(seed, turns) as act:
                return await act(*prompt)
        async with self._alone:
            plain = self._policy.engine
            engine = Engine(Updated(plain.network, update), plain.tokenizer, plain.settings)
            with self._policy.on(engine).resume(seed, turns) as act:
                return await act(*prompt)


class Updated(Network):
    """A view of a network, whose output layer reads h + U h. The two share all weights."""

    def __init__(self, network: Network, update: Tensor) -> None:
        vars(self).update(vars(network))
        self._plain, self._update = network, update

    def head(self, hidden: Tensor) -> Logits:
        def logits(slots: list[int], columns: list[int] | None) -> Tensor:
            read = self._plain.head(self._shifted(select(hidden, slots)))
            return read(list(range(len(slots))), columns)

        return logits

    def flat(self, rows: Sequence[Sequence[int]], keep: Sequence[int], **kwargs: Any) -> Any:
        layer = self._stock.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, given: self._shifted(*given)):
            return self._plain.flat(rows, keep, **kwargs)

    def _shifted(self, hidden: Tensor) -> Tensor:
        exact = hidden.detach().float()
        return (exact + exact @ self._update.T).to(hidden.dtype)


@torch.enable_grad()
def moved(network: Network, update: Tensor | None, reply: Tokens, shift: float) -> Tensor | None:
    """Return U after one step towards p' = p e^s / (1 - p + p e^s), for a reply of probability p.

    That target adds s = reward / beta to the reply's log-odds. The smallest change that does so to
    first order is s g / |g|^2, with g = grad log p / (1 - p). A certain reply has none: None.
    """
    width = network.value_head.moments.shape[1]
    start = torch.zeros(width, width, device=network.device) if update is None else update
    leaf = start.detach().requires_grad_()
    asked = Request.of(*reply.keyed(), reply.allowed, reply.temperature or 1.0)
    scores = next(Scorer(Updated(network, leaf), 0).packs([asked]), None)
    if scores is None or (logprob := scores.logprobs.sum()) > CERTAIN:
        return None
    [gradient] = torch.autograd.grad(logprob, leaf)
    return start - shift * math.expm1(logprob.item()) * gradient / gradient.square().sum()


def _received(turn: Turn, shown: list[Message]) -> Episode:
    """Return a reply and its answer, which is recorded, or else is what is shown after it."""
    latest = [*takewhile(lambda message: message["role"] != "assistant", reversed(shown))][::-1]
    answer = turn.step.observation or [*dropwhile(lambda m: m["role"] == "system", latest)]
    step = turn.step.model_copy(update={"observation": answer})
    return Episode(messages=turn.messages, tools=turn.tools, steps=[step], status="open")
