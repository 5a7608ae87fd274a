"""A model behind an OpenAI-compatible URL."""

import hashlib
from collections.abc import Sequence

from perstep.core import media
from perstep.core.episode import Message, Step, Tool
from perstep.core.errors import InputError, log
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.core.settings import FormatSettings, PolicySettings
from perstep.engine import budget
from perstep.models.base import Model, Request, before_stop
from perstep.models.concurrent import gather_or_cancel
from perstep.models.limits import requested_tokens
from perstep.models.reply_format import LOGPROBS
from perstep.models.server import choices as picking
from perstep.models.server.client import Server
from perstep.models.server.dialects import Dialect, Sampled, dialect_of
from perstep.models.server.queries import Queries
from perstep.models.server.requests import (
    format_fields,
    request_body,
    require_answer,
    require_own_format,
)
from perstep.models.usage import Usage, is_dry_run, step_meta

CHOICE_TRIES = 3


def reply_tokens(server: Server, settings: PolicySettings, chat_format: FormatSettings) -> int:
    """A server does not say whether its model thinks, so by default there is room for that.

    Some refuse a request whose limit does not fit beside the prompt, hence the quarter.
    """
    if settings.max_tokens:
        return settings.max_tokens
    if requested := requested_tokens():
        return budget.reply_share(requested)
    thinks = chat_format.thinking is not False
    usual = budget.reply_share(settings.reply_tokens(thinks))
    return min(usual, max(1, server.max_context // 4)) if server.max_context else usual


class ServerModel(Model):
    """`generate` is never cached, since two samples of a task must be two draws.

    `reply` and `probabilities` are answered from a cache on disk, within `caching`.
    """

    image_tokens = media.SERVED_TOKENS

    def __init__(
        self,
        server: Server,
        settings: PolicySettings | None = None,
        chat_format: FormatSettings | None = None,
    ) -> None:
        self.server, self._settings = server, settings or PolicySettings()
        self.chat_format = chat_format or FormatSettings()
        require_own_format(server, self.chat_format)
        self._own_dialect = dialect_of(server)
        self._queries = Queries(server, self._own_dialect, self.chat_format)
        self.prefills = self._own_dialect.prefill is not None
        self.max_context = server.max_context or server.loaded_context

    @property
    def _dialect(self) -> Dialect:
        """A dry run pretends only the chat route, so it must use none of a server's own."""
        return Dialect(self.server) if is_dry_run() else self._own_dialect

    @property
    def max_tokens(self) -> int:
        return reply_tokens(self.server, self._settings, self.chat_format)

    async def generate(self, request: Request) -> Step:
        base, turn = request.seeds
        seed = int.from_bytes(hashlib.sha256(f"{base}/{turn}".encode()).digest()[:4])
        if request.choices:
            return await self._choose(request.messages, request.choices, seed)
        if not request.opening:
            request = request._replace(start=request.format.start)
        sampled = await self._write(request, seed)
        if not request.opening:
            require_answer(self.server, sampled.completion)
        if self._dialect.gives_tokens and not sampled.tokens:
            log.warning("Some steps have no token ids, since the server did not give them all.")
        message = sampled.completion.choices[0].said(f"call_{turn}_")
        said = before_stop(message["content"], self._settings.stop)  # not every server heeds them
        step = self._step(message | {"content": request.opening + said}, [sampled])
        entries = sampled.completion.choices[0].entries
        if entries and request.format.top_logprobs is not None:
            step.meta[LOGPROBS] = [entry.model_dump(exclude_unset=True) for entry in entries]
        return step.model_copy(update={"tokens": None}) if request.opening else step

    async def reply(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Tool] = (),
        choices: Sequence[str] | None = None,
        seed: int = 0,
        temperature: float = 0.0,
        max_tokens: int = 256,
    ) -> Message:
        """A server may answer with none of the `choices`."""
        return await self._queries.reply(messages, tools, choices, seed, temperature, max_tokens)

    async def probabilities(
        self, prompts: Sequence[list[Message]], choices: Sequence[str]
    ) -> list[list[float] | None]:
        return await gather_or_cancel(self._queries.probabilities(p, choices) for p in prompts)

    async def _write(self, prompt: Request, seed: int) -> Sampled:
        settings, prefill = self._settings, self._dialect.prefill if prompt.opening else {}
        if prefill is None and not prompt.format.start:  # an agent's own prefill is sent as it is
            raise InputError(
                f"this search goes on from the middle of a reply, which {self.server.model} cannot "
                "do. A local model can, and so can vLLM, SGLang and llama.cpp."
            )
        begun = [{"role": "assistant", "content": prompt.opening}] * bool(prompt.opening)
        body = request_body(
            self.server,
            [*prompt.messages, *begun],
            prompt.tools,
            seed=seed,
            temperature=settings.temperature,
            max_tokens=self.max_tokens,
            stop=settings.stop,
            top_p=settings.top_p,
            chat_format=self.chat_format,
        )
        body = format_fields(prompt.format, prompt.tools) | body
        return await self._dialect.sample(body | (prefill or {}), {})

    async def _choose(self, messages: list[Message], choices: Sequence[str], seed: int) -> Step:
        """Have the server enforce the choices, or else list them, and ask again after a miss.

        A grammar lets a choice be spelt in any tokens, so those are not recorded as the policy's.
        """
        constraint = self._dialect.constraint(choices)
        shown = messages if constraint else picking.offered(messages, choices)
        room = max(self.max_tokens, picking.room_for(choices))
        tries, temperature = list[Sampled](), self._settings.temperature
        for _ in range(CHOICE_TRIES):
            body = request_body(
                self.server,
                shown,
                seed=seed,
                temperature=temperature,
                max_tokens=room,
                chat_format=self.chat_format,
            )
            if not tries and (drawn := await self._dialect.choose(body, choices)):
                return self._step(drawn.completion.choices[0].said(""), [drawn])
            completion = (await self._dialect.sample(body, constraint)).completion
            tries.append(Sampled(completion))
            if "" not in choices:
                require_answer(self.server, completion)
            reply = completion.choices[0].said("")["content"]
            choice = choices[0] if is_dry_run() else picking.chosen(reply, choices)
            if choice is not None:
                return self._step({"role": "assistant", "content": choice}, tries)
            shown = picking.offered([*shown, {"role": "assistant", "content": reply}], choices)
        raise ModelError(
            f"{self.server.model} named none of the choices in {CHOICE_TRIES} tries; "
            f"it last said {reply!r:.80}"
        )

    def _step(self, message: Message, tries: list[Sampled]) -> Step:
        completion, tokens = tries[-1]
        most, used = self._settings.max_context, completion.used
        if most and used and used.input_tokens >= most:
            raise ContextOverflowError(f"{used.input_tokens} tokens, of at most {most}")
        known = [usage for sampled in tries if (usage := sampled.completion.used)]
        total = Usage(*map(sum, zip(*known, strict=True))) if known else None
        meta = step_meta(total, self.server.options.prices, completion.choices[0].finish_reason)
        return Step(action=message, tokens=tokens, meta=meta)
