"""ROSA: a policy that learns from the user within one conversation, and forgets it afterwards."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import dropwhile, takewhile
from typing import Annotated, Any, TypeAlias

from pydantic import Field
from torch import Tensor

from perstep import Episode, InputError, Policy, Step
from perstep.core import Message, Tool, on_caller
from perstep.engine import Engine, ScoreRequest, UpdatedNetwork, updated_matrix
from perstep.models import Act, LocalModel, Turn

UPDATES = "updates"  # in a step's meta: how many of its conversation's updates it was drawn under
StepScores: TypeAlias = Callable[[Episode], Awaitable[Sequence[float | None]]]


class Adapting:
    """Before each reply, takes one step on the last, by the judge's score of how it was received.

    ROSA. An updated conversation is sampled alone, with a cache of its own.
    """

    def __init__(
        self, policy: Policy, judge: StepScores, *, beta: Annotated[float, Field(gt=0)] = 1.0
    ) -> None:
        if not isinstance(policy, LocalModel):
            raise InputError("an update within a conversation needs a local --model")
        self._policy, self._judge, self._beta = policy, judge, beta
        self._alone = asyncio.Lock()  # so that one such cache exists at a time

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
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
                    reply = ScoreRequest.of(
                        *tokens.keyed(), tokens.allowed, tokens.temperature or 1.0
                    )
                    move = partial(updated_matrix, network, update, reply, reward / self._beta)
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
            with self._policy.conversation(seed, turns) as act:
                return await act(*prompt)
        async with self._alone:
            plain = self._policy.engine
            engine = Engine(UpdatedNetwork(plain.network, update), plain.tokenizer, plain.settings)
            with self._policy.on(engine).conversation(seed, turns) as act:
                return await act(*prompt)


def _received(turn: Turn, shown: list[Message]) -> Episode:
    """Return a reply and its answer, which is recorded, or else is what is shown after it."""
    latest = [*takewhile(lambda message: message["role"] != "assistant", reversed(shown))][::-1]
    answer = turn.step.observation or [*dropwhile(lambda m: m["role"] == "system", latest)]
    step = turn.step.model_copy(update={"observation": answer})
    return Episode(messages=turn.messages, tools=turn.tools, steps=[step], status="open")
