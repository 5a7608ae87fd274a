"""Choices on vLLM as a local model draws them: each in its own tokens, a token at a time.

A grammar would also admit every other spelling of a choice, which changes the odds.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from pydantic import Field

from perstep.core.episode import Tokens
from perstep.models.server.client import Body, Server
from perstep.models.server.errors import RejectedError
from perstep.models.server.wire import UNCUT, Billed, Shape
from perstep.models.usage import Usage

AT_ONCE = 128  # ids whose log-probs one request asks for
_MARK = "Answer"

_Ids = tuple[int, ...]


class Speller:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._known: dict[str, _Ids] = {}
        self._is_offered = True

    async def draw(self, body: Body, choices: Sequence[str]) -> tuple[str, Usage, Tokens] | None:
        """Return a choice for a chat request, or None if the server or its template cannot."""
        if not self._is_offered or any(
            isinstance(m.get("content"), list) for m in body["messages"]
        ):
            return None
        try:
            if found := await self._context(body):
                return await self._draw(*found, choices, body["temperature"], body["seed"])
        except RejectedError:
            self._is_offered = False
        return None

    async def _draw(
        self, context: _Ids, end: int, choices: Sequence[str], temperature: float, seed: int
    ) -> tuple[str, Usage, Tokens] | None:
        spelled, rng = await self._spelled(choices, end), np.random.default_rng(seed)
        action, logprobs, allowed, usages = list[int](), [], [], [Usage(0, 0)]
        while tuple(action) not in spelled:
            n = len(action)
            among = sorted({ids[n] for ids in spelled if ids[:n] == tuple(action)})
            found = {among[0]: 0.0}
            if len(among) > 1:
                found = await self._logprobs([*context, *action], among, usages)
            if not found.keys() >= set(among):
                self._is_offered = False
                return None
            scores = np.array([found[token] for token in among]) / (temperature or 1)
            scores -= np.logaddexp.reduce(scores)
            place = int(np.argmax(scores + rng.gumbel(size=len(among)) if temperature else scores))
            action.append(among[place])
            logprobs.append(float(scores[place]) if temperature else 0.0)
            allowed.append(among)
        tokens = Tokens.of(
            context, action, logprobs=logprobs, allowed=allowed, temperature=temperature
        )
        return spelled[tuple(action)], Usage(*map(sum, zip(*usages, strict=True))), tokens

    async def _context(self, body: Body) -> tuple[_Ids, int] | None:
        """Return the ids before an answer that is given without thinking, and the one after."""
        chat: Body = {key: body[key] for key in ("messages", "chat_template_kwargs") if key in body}
        answered = [*body["messages"], {"role": "assistant", "content": _MARK}]
        prompt, mark = await self._tokenized(chat), await self._words(_MARK)
        whole = await self._tokenized(chat | {"messages": answered, "add_generation_prompt": False})
        if whole[: len(prompt)] == prompt:
            for start in range(len(prompt), len(whole) - len(mark)):
                if whole[start : start + len(mark)] == mark:
                    return whole[:start], whole[start + len(mark)]
        return None

    async def _spelled(self, choices: Sequence[str], end: int) -> dict[_Ids, str]:
        """Return the choices by their ids. One that is the start of another ends the turn."""
        spelled = {await self._words(choice): choice for choice in choices}
        open_ended = {(), *(a for a, b in pairwise(sorted(spelled)) if b[: len(a)] == a)}
        return {(*ids, end) if ids in open_ended else ids: text for ids, text in spelled.items()}

    async def _words(self, text: str) -> _Ids:
        if text not in self._known:
            self._known[text] = await self._tokenized({"prompt": text, "add_special_tokens": False})
        return self._known[text]

    async def _tokenized(self, body: Body) -> _Ids:
        url = f"{self._server.root}/tokenize"
        return (await self._server.post(url, body, _Tokenized, paid=False)).tokens

    async def _logprobs(
        self, ids: list[int], among: list[int], usages: list[Usage]
    ) -> dict[int, float]:
        found: dict[int, float] = {}
        for start in range(0, len(among), AT_ONCE):
            body = UNCUT | {"prompt": ids, "max_tokens": 1, "temperature": 1.0, "logprobs": 0}
            body |= {"logprob_token_ids": among[start : start + AT_ONCE]}
            body |= {"return_tokens_as_token_ids": True}
            answer = await self._server.post(f"{self._server.url}/completions", body, _Next)
            usages.append(answer.used or Usage(len(ids), 1))
            for name, logprob in answer.choices[0].logprobs.top_logprobs[0].items():
                found[int(name.removeprefix("token_id:"))] = logprob
        return found


class _Tokenized(Shape):
    tokens: _Ids


class _Logprobs(Shape):
    top_logprobs: list[dict[str, float]] = Field(min_length=1)


class _Choice(Shape):
    logprobs: _Logprobs


class _Next(Billed):
    choices: list[_Choice] = Field(min_length=1)
