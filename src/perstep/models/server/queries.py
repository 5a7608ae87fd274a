"""Single questions to a server, as a judge or a simulated user asks them."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pydantic import TypeAdapter

from perstep.core.episode import Message, Tool
from perstep.core.settings import THINKING_TOKENS, FormatSettings
from perstep.engine import budget
from perstep.models.caching import is_caching
from perstep.models.server import choices as picking
from perstep.models.server.cache import remembered
from perstep.models.server.client import Body, Server, on_loop
from perstep.models.server.dialects import Dialect
from perstep.models.server.errors import UnfinishedError
from perstep.models.server.requests import ask, request_body, require_answer
from perstep.models.server.wire import Completion

T = TypeVar("T")

TOP_LOGPROBS = 20  # the most that OpenAI and vLLM give
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Message)
_ODDS: TypeAdapter[list[float] | None] = TypeAdapter(list[float] | None)


class Queries:
    """Questions whose answers may be cached, and whose limit on tokens leaves out any thinking."""

    def __init__(self, server: Server, dialect: Dialect, chat_format: FormatSettings) -> None:
        self._server, self._dialect = server, dialect
        self._request = partial(request_body, server, chat_format=chat_format)

    async def reply(
        self,
        messages: list[Message],
        tools: Sequence[Tool],
        choices: Sequence[str] | None,
        seed: int,
        temperature: float,
        max_tokens: int,
    ) -> Message:
        constraint = self._dialect.constraint(choices) if choices else {}
        body = self._request(
            picking.offered(messages, choices) if choices and not constraint else messages,
            () if choices else tools,
            seed=seed,
            temperature=temperature,
            max_tokens=max(max_tokens, picking.room_for(choices or ())),
        )
        body |= constraint

        async def answer() -> Message:
            message = (await self._ask(body)).choices[0].said("call_")
            choice = picking.chosen(message["content"], choices or ())
            return message if choice is None else {"role": "assistant", "content": choice}

        return await self._once(body, _MESSAGE, answer)

    async def probabilities(
        self, prompt: list[Message], choices: Sequence[str]
    ) -> list[float] | None:
        shown, room = picking.offered(prompt, choices), picking.room_for(choices) + 4
        body = self._request(shown, seed=0, temperature=0.0, max_tokens=room)
        body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        return await self._once(body, _ODDS, partial(self._read_odds, body, choices))

    async def _read_odds(self, body: Body, choices: Sequence[str]) -> list[float] | None:
        """Trust the log-probs unless they are of a thought, and else take the reply as certain."""
        completion = await self._ask(body)
        answer = completion.choices[0]
        message = answer.said("")
        thought = completion.has_thought or "<think>" in message["content"]
        if not thought and (odds := picking.odds(answer.entries, choices)):
            return odds
        choice = picking.chosen(message["content"], choices)
        return None if choice is None else [float(other == choice) for other in choices]

    async def _ask(self, body: Body) -> Completion:
        """A limit is for the answer. A model that turns out to think gets room for that on top."""
        server, body = self._server, self._dialect.uncut | body
        room = 0 if server.options.thinking_tokens else budget.reply_share(THINKING_TOKENS)
        if room and not server.quirks.thinks:
            with suppress(UnfinishedError):
                completion = await ask(server, body)
                if not (completion.is_cut and completion.has_thought):
                    require_answer(server, completion)
                    return completion
            server.quirks.thinks = True
        completion = await ask(server, body | {"max_tokens": body["max_tokens"] + room})
        require_answer(server, completion)
        return completion

    async def _once(self, body: Body, kind: TypeAdapter[T], get: Callable[[], Awaitable[T]]) -> T:
        if self._server.options.cache and is_caching():
            return await on_loop(remembered(self._server, body, kind, get))
        return await get()
