"""Requests to one server: paced, paid for, and tried again.

They all run on an event loop of their own. So any thread or loop may call, and an environment
that blocks its own loop cannot time a request out.
"""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from difflib import get_close_matches
from functools import cache
from threading import Lock
from typing import Any, TypeVar

import openai
from pydantic import ValidationError

from perstep import media
from perstep.engine import budget
from perstep.errors import InputError, explain, log
from perstep.files import parse_json
from perstep.parts import ContextOverflowError, ModelError
from perstep.policies import spending
from perstep.policies.server import address
from perstep.policies.server.faults import PassingError, RejectedError, classify
from perstep.policies.server.wire import Card, Completion, Listing, Receipt, Shape
from perstep.policies.spending import StopError, Usage
from perstep.threads import new_loop

T = TypeVar("T")
S = TypeVar("S", bound=Shape)
Body = dict[str, Any]

FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 30.0  # seconds
DEAD_AFTER = 20  # calls in a row that spent their retries
_IMAGE_TOKENS = 50_000
_TEMPLATE_TOKENS = 256  # room for what a server adds to the messages
_FOR_EVER = 1e9  # seconds
_NO_KEY = "none"  # the client insists on one
_starting = Lock()
_started_loop = cache(new_loop)


def connect(name: str, base: bool = False) -> "Server":
    """Return the model at `URL#model,option=value`, having asked what the server offers."""
    server = Server(*address.parse(name))
    asyncio.run_coroutine_threadsafe(server.introduce(base), _loop()).result()
    return server


async def on_loop(work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on the servers' event loop, in the caller's context."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _loop()))


class Server:
    def __init__(self, url: str, model: str | None, options: address.Options) -> None:
        self.url, self.model, self.options = url, model or "", options
        self.root = url.removesuffix("/v1")  # where its routes beyond OpenAI's are
        self.card = Card(id=self.model)
        self.refused: set[str] = set()  # fields of a request that it does not take
        self._client = _client(url, options.key())
        self._listed: list[str] = []
        self._room = asyncio.Semaphore(options.concurrency)
        self._not_before = 0.0
        self._answers = self._given_up = 0

    @property
    def max_context(self) -> int | None:
        return self.options.max_context or self.card.max_context

    async def introduce(self, base: bool = False) -> None:
        """Read `/models`, which is free. A server may lack it, if the model is named.

        With `base`, adapters are passed over.
        """
        cards = [card for card in await self._cards() if not (base and card.extra("parent"))]
        self._listed = [card.id for card in cards]
        if not self.model and len(cards) != 1:
            raise InputError(f"name a model, as {self.url}#NAME. {self._offer()}")
        self.model = self.model or cards[0].id
        if cards and self.model not in self._listed:  # it may be an alias
            log.warning("%s does not list %r. %s", self.url, self.model, self._offer())
        usual = cards[0] if len(cards) == 1 else self.card
        self.card = next((card for card in cards if card.id == self.model), usual)

    async def chat(self, body: Body) -> Completion:
        """Send one chat-completions request, without streaming."""
        if spending.is_dry_run():
            return await on_loop(self._pretend(body))
        return await self.post(f"{self.url}/chat/completions", body, Completion)

    async def post(self, url: str, body: Body, shape: type[S], *, paid: bool = True) -> S:
        """Send a request until its answer has this shape, or the retries are spent."""
        return await on_loop(self._post(url, body | {"model": self.model}, shape, paid))

    async def ask(self, url: str, body: Body, shape: type[S]) -> S:
        """As `post`, for a body that is whole as it is, and that costs nothing."""
        return await on_loop(self._post(url, body, shape, paid=False))

    async def command(self, url: str, body: Body) -> None:
        """Have the server do something. It may answer in plain text, or with nothing."""
        if not (answer := await self.ask(url, body, Receipt)).success:
            raise ModelError(f"{url} answered {self._masked(answer.model_dump_json()):.200}")

    async def _post(self, url: str, body: Body, shape: type[S], paid: bool) -> S:
        try:
            return await self._retrying(lambda: self._attempt(url, body, shape, paid))
        except StopError as error:
            spending.note_stop(error)
            raise

    async def _retrying(self, attempt: Callable[[], Coroutine[Any, Any, S]]) -> S:
        """Back off exponentially. A rate limit spends no retries while other calls get through."""
        failures, answers = 0, self._answers
        while True:
            try:
                return await attempt()
            except PassingError as fault:
                is_queueing = fault.status == 429 and self._answers > answers
                failures, answers = 0 if is_queueing else failures + 1, self._answers
                if failures > self.options.retries:
                    raise self._giving_up(fault, failures) from None
                await asyncio.sleep(0 if fault.wait else _backoff(failures))

    async def _attempt(self, url: str, body: Body, shape: type[S], paid: bool) -> S:
        async with self._room:
            if not paid:
                await self._turn(0)
                return await self._send(url, body, shape)
            async with self._paying(self._most(body)) as call:
                call.free = True
                await self._turn(60 / (self.options.calls_per_minute or float("inf")))
                call.free = False
                try:
                    answer = await self._send(url, body, shape)
                except (PassingError, ModelError, ContextOverflowError, StopError) as error:
                    call.free = not isinstance(error, PassingError) or error.free
                    raise
                call.usage, call.answered = answer.used, True
        self._answers, self._given_up = self._answers + 1, 0
        return answer

    @asynccontextmanager
    async def _paying(self, most: Usage | None) -> AsyncIterator[spending.Call]:
        """Keep to `max_cost`, and to a search's budget, which pays for all that is billed."""
        async with budget.writing(None, (), sum(most or ())) as share:
            limit = asyncio.timeout(min(share.deadline - time.monotonic(), _FOR_EVER))
            try:
                async with limit, spending.spend(self.model, self.options.prices, most) as call:
                    try:
                        yield call
                    finally:
                        share.used = sum(call.usage or ()) or share.used * (not call.free)
            except TimeoutError:
                if not limit.expired():
                    raise
                share.deadline = 0  # the loop's clock may be a tick ahead

    async def _turn(self, spacing: float) -> None:
        while (wait := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        self._not_before = time.monotonic() + spacing

    async def _send(self, url: str, body: Body | None, shape: type[S]) -> S:
        """Make one request. No exception is chained, since the client's may quote the key."""
        seconds = self.options.timeout if body is not None else min(self.options.timeout, 30)
        try:
            async with asyncio.timeout(seconds):
                if body is not None:
                    raw = await self._client.post(url, cast_to=bytes, body=body)
                else:
                    raw = await self._client.get(url, cast_to=bytes)
        except TimeoutError:
            raise PassingError(f"no answer in {seconds:g} s", free=False) from None
        except openai.APIStatusError as error:
            raise self._fault(error, is_listing=body is None) from None
        except openai.APIError as error:
            cause = error.__cause__ or error
            unsent = type(cause).__name__.startswith("Connect")
            text = self._masked(str(cause) or type(cause).__name__)
            raise PassingError(text, free=unsent) from None
        except (TypeError, ValueError) as error:
            raise ModelError(f"the request is not JSON: {self._masked(str(error))}") from None
        return self._read(raw, shape)

    def _read(self, raw: bytes, shape: type[S]) -> S:
        try:
            is_plain = shape is Receipt and not raw.lstrip().startswith(b"{")
            return shape.model_validate({} if is_plain else parse_json(raw))
        except ValueError as error:
            why = explain(error) if isinstance(error, ValidationError) else "not JSON"
            start = self._masked(raw.decode(errors="replace"))[:200]
            why = why.partition(", got ")[0]
            broken = f"a broken answer ({why}): {start!r}"
            raise PassingError(broken, free=False, status=200) from None

    def _fault(self, error: openai.APIStatusError, is_listing: bool) -> Exception:
        if error.status_code == 401:  # its text may quote part of the key
            variable = self.options.key_variable or "a variable named by key_env"
            if self._client.api_key == _NO_KEY:
                return StopError(f"{self.url} wants a key: put it in {variable}")
            return StopError(f"{self.url} refused the key in {variable}")
        body: Any = self._masked(error.response.text)
        with suppress(ValueError):
            body = parse_json(body.encode())
        fault = classify(self.url, error.status_code, body, error.response.headers)
        if isinstance(fault, PassingError) and fault.wait:  # it holds for every call
            self._not_before = max(self._not_before, time.monotonic() + fault.wait)
        if isinstance(fault, RejectedError) and not is_listing and self._is_misaddressed(fault):
            return StopError(f"{fault}\nCheck the URL, the model and the key. {self._offer()}")
        return fault

    def _is_misaddressed(self, fault: RejectedError) -> bool:
        if self._answers or "logprobs" in fault.cause:  # some forbid them with a 403
            return False
        is_unlisted = bool(self._listed) and self.model not in self._listed
        return fault.status in (403, 404, 405, 501) or (is_unlisted and self.model in fault.cause)

    def _giving_up(self, fault: PassingError, attempts: int) -> Exception:
        self._given_up += 1
        if self._given_up >= DEAD_AFTER:
            return StopError(f"{DEAD_AFTER} calls in a row to {self.url} failed, with {fault}")
        return ModelError(f"{self.url} failed {attempts} times, the last with {fault}")

    async def _cards(self) -> list[Card]:
        for attempt in range(1 + min(2, self.options.retries)):
            await asyncio.sleep(_backoff(attempt) / 2 if attempt else 0)
            await self._turn(0)
            try:
                return (await self._send(f"{self.url}/models", None, Listing)).data
            except PassingError as error:
                fault = error
            except (RejectedError, ContextOverflowError):
                return []
        if self.model and fault.status:
            return []
        raise InputError(f"cannot reach a model server at {self.url}: {fault}")

    async def _pretend(self, body: Body) -> Completion:
        most = self._most(body)
        prompt = json.dumps([body.get("messages"), body.get("tools")], ensure_ascii=False)
        usage = Usage(spending.rough_tokens(prompt), most.output_tokens if most else 0)
        async with spending.spend(self.model, self.options.prices, most) as call:
            call.usage, call.answered = usage, True
        return Completion.of("", usage)

    def _most(self, body: Body) -> Usage | None:
        """Bound a request's tokens. No token of text is shorter than a byte.

        A plain picture can have fewer bytes than tokens, so each image adds a generous allowance.
        """
        limit = body.get("max_tokens") or body.get("max_completion_tokens") or self.max_context
        words, images = media.without_images(json.dumps(body, ensure_ascii=False))
        size = len(words.encode(errors="replace")) + images * _IMAGE_TOKENS
        return Usage(size + _TEMPLATE_TOKENS, limit * body.get("n", 1)) if limit else None

    def _offer(self) -> str:
        if not self._listed:
            return "It lists no models." + " Most such URLs end in /v1." * ("/v1" not in self.url)
        nearest = get_close_matches(self.model, self._listed, n=8, cutoff=0)
        more = f" and {len(self._listed) - 8} more" * (len(self._listed) > 8)
        return f"It lists {', '.join(sorted(nearest))}{more}."

    def _masked(self, text: str) -> str:
        key = self._client.api_key
        return text.replace(key, "[key]") if len(key) > len(_NO_KEY) else text


def _backoff(failures: int) -> float:
    longest = min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 16), LONGEST_BACKOFF)
    return longest * random.SystemRandom().uniform(0.5, 1)  # environments may seed the global one


@cache
def _client(url: str, key: str) -> openai.AsyncOpenAI:
    waits = openai.Timeout(None, connect=10)
    return openai.AsyncOpenAI(base_url=url, api_key=key or _NO_KEY, max_retries=0, timeout=waits)


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _started_loop()
