"""What open servers offer beyond OpenAI's protocol: enforced choices, and the exact tokens.

Every sampling field is sent, since each of them fills gaps with defaults that cut the
distribution. Log-probs are kept only where they are sure to be those of the distribution that was
sampled, as `Tokens` promises.
"""

import json
import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from pydantic import NonNegativeInt, ValidationError

from perstep.core.episode import Tokens
from perstep.core.errors import warn_once
from perstep.models.server.client import Body, Server
from perstep.models.server.requests import ask
from perstep.models.server.token_choices import Speller
from perstep.models.server.wire import UNCUT, Completion, Entry, Shape
from perstep.models.usage import Usage

_MASKING = {"tools", "response_format"}  # with these, a server may sample under a grammar


class Sampled(NamedTuple):
    completion: Completion
    tokens: Tokens | None = None


class Dialect:
    """Any server. It is sent only what OpenAI defines."""

    gives_tokens: ClassVar[bool] = False
    uncut: ClassVar[Body] = {}
    prefill: ClassVar[Body | None] = None  # the fields that make it go on from the last message

    def __init__(self, server: Server) -> None:
        self.server = server

    def constraint(self, choices: Sequence[str]) -> Body:
        """Return the fields that keep a reply to these choices, if the server has any."""
        return {}

    async def choose(self, body: Body, choices: Sequence[str]) -> Sampled | None:
        """Draw a choice just as a local model would, if the server allows that."""
        return None

    async def sample(self, body: Body, constraint: Body) -> Sampled:
        return Sampled(await ask(self.server, body))


class _Vllm(Dialect):
    """Whether its log-probs are tempered is set where it starts, so only temperature 1 is sure."""

    gives_tokens = True
    uncut: ClassVar[Body] = UNCUT
    asks: ClassVar[Body] = {"return_token_ids": True}
    prefill: ClassVar[Body | None] = {
        "continue_final_message": True,
        "add_generation_prompt": False,
    }

    def constraint(self, choices: Sequence[str]) -> Body:
        return {"structured_outputs": {"choice": list(choices)}}

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.server)

    async def choose(self, body: Body, choices: Sequence[str]) -> Sampled | None:
        if drawn := await self._speller.draw(body, choices):
            choice, usage, tokens = drawn
            return Sampled(Completion.of(choice, usage), tokens)
        warn_once(
            f"{self.server.url} draws some choices under a grammar, so their odds differ from a "
            "local model's, and their steps have no token ids."
        )
        return None

    async def sample(self, body: Body, constraint: Body) -> Sampled:
        body = self.uncut | body | self.asks | constraint | {"logprobs": True}
        completion = await ask(self.server, body)
        context, action, logprobs = self.read(completion)
        is_sure = body["temperature"] == body["top_p"] == 1 and not body.keys() & _MASKING
        is_sure &= not self.server.options.extra_body
        return _sampled(completion, body, context, action, logprobs if is_sure else None)

    def read(self, completion: Completion) -> tuple[Any, Any, list[float | None]]:
        choice = completion.choices[0]
        logprobs = [entry.logprob for entry in choice.entries]
        return completion.extra("prompt_token_ids"), choice.extra("token_ids"), logprobs


class _Sglang(_Vllm):
    asks: ClassVar[Body] = {"return_prompt_token_ids": True, "return_meta_info": True}

    def constraint(self, choices: Sequence[str]) -> Body:
        escaped = (re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", choice) for choice in choices)
        return {"regex": f"({'|'.join(escaped)})"}

    async def choose(self, body: Body, choices: Sequence[str]) -> Sampled | None:
        return None

    def read(self, completion: Completion) -> tuple[Any, Any, list[float | None]]:
        choice = completion.choices[0]
        try:
            rows = _MetaInfo.model_validate(choice.extra("meta_info")).output_token_logprobs
        except ValidationError:
            rows = []
        return choice.extra("prompt_token_ids"), [r[1] for r in rows], [r[0] for r in rows]


class _MetaInfo(Shape):
    output_token_logprobs: list[tuple[float | None, int, str | None]]


class _LlamaCpp(Dialect):
    """Its chat route loses the ids of stop strings and of split characters; its own has them all.

    So the chat route serves only for what that one alone can parse: tool calls, formats and images.
    """

    gives_tokens = True
    uncut: ClassVar[Body] = {"samplers": ["temperature"], "dynatemp_range": 0.0, "mirostat": 0}
    prefill: ClassVar[Body | None] = {}

    def constraint(self, choices: Sequence[str]) -> Body:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
        return {"grammar": f"root ::= {' | '.join(literals)}"}

    async def sample(self, body: Body, constraint: Body) -> Sampled:
        body = self.uncut | body | constraint
        if "top_p" in body:
            body["samplers"] = ["temperature", "top_p"]
        if any(isinstance(message.get("content"), list) for message in body["messages"]):
            return Sampled(await ask(self.server, body))
        prompt, context = await self._context(body)
        if body.keys() & {*_MASKING, "logprobs"}:
            asks = {"logprobs": True, "top_logprobs": body.get("top_logprobs") or 1}
            completion = await ask(self.server, body | asks)
            action = [entry.id for entry in completion.choices[0].entries]
            return _sampled(completion, body, context, action, None)
        fields = {key: value for key, value in body.items() if key != "messages"}
        fields |= {"prompt": context, "return_tokens": True}
        fields |= {"n_probs": 1, "post_sampling_probs": True}
        reply = await self.server.post(self._url("completion"), fields, _Generated)
        ending = "length" if reply.is_cut else "stop"
        opened = "<think>" if prompt.rstrip().endswith("<think>") else ""
        completion = Completion.of(opened + reply.content, reply.used, ending)
        chances = [entry.prob for entry in reply.completion_probabilities]
        logprobs = [math.log(chance) if chance else None for chance in chances]
        is_sure = body["temperature"] > 0 and "top_p" not in body
        is_sure &= not self.server.options.extra_body
        return _sampled(completion, body, context, reply.tokens, logprobs if is_sure else None)

    async def _context(self, body: Body) -> tuple[str, list[int]]:
        keys = ("messages", "tools", "chat_template_kwargs")
        chat: Body = {key: body[key] for key in keys if key in body}
        text = await self.server.post(self._url("apply-template"), chat, _Rendered, paid=False)
        fields = {"content": text.prompt, "add_special": True}
        ids = await self.server.post(self._url("tokenize"), fields, _Ids, paid=False)
        return text.prompt, ids.tokens

    def _url(self, route: str) -> str:
        return f"{self.server.root}/{route}"


class _Rendered(Shape):
    prompt: str


class _Ids(Shape):
    tokens: list[int]


class _Generated(_Ids):
    content: str
    stop_type: str
    tokens_evaluated: NonNegativeInt
    tokens_predicted: NonNegativeInt
    completion_probabilities: tuple[Entry, ...] = ()

    @property
    def used(self) -> Usage:
        return Usage(self.tokens_evaluated, self.tokens_predicted)

    @property
    def is_cut(self) -> bool:
        return self.stop_type == "limit"


_BY_OWNER = {"vllm": _Vllm, "sglang": _Sglang, "llamacpp": _LlamaCpp}


def dialect_of(server: Server) -> Dialect:
    """Tell a server by the `owned_by` under which it lists its model."""
    return _BY_OWNER.get(str(server.card.owned_by), Dialect)(server)


def _sampled(
    completion: Completion,
    body: Body,
    context: Any,
    action: Any,
    logprobs: Sequence[float | None] | None,
) -> Sampled:
    """Keep ids only if they are as many as the server counted, and log-probs only if all are in."""
    cut = completion.is_cut
    try:
        tokens = Tokens(context=context, action=action, temperature=body["temperature"], cut=cut)
    except ValidationError:
        return Sampled(completion)
    if not tokens.action or completion.used != (len(tokens.context), len(tokens.action)):
        return Sampled(completion)
    known = [p for p in logprobs or () if p is not None and -9999 < p < 1e-3]  # -9999 means none
    if len(known) == len(tokens.action) == len(logprobs or ()):
        tokens.logprobs = known
    return Sampled(completion, tokens)
