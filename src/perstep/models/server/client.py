"""Requests to one server: paced, paid for, and tried again.

They all run on an event loop of their own. So any thread or loop may call, and an environment
that blocks its own loop cannot time a request out.
"""

import asyncio
import json
import random
import re
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from difflib import get_close_matches
from functools import cache
from threading import Lock
from typing import Any, TypeVar

import httpx2
from pydantic import ValidationError

from perstep.core import media
from perstep.core.errors import InputError, explain, log
from perstep.core.files import parse_json
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.core.threads import new_loop
from perstep.engine import budget
from perstep.models.server import address
from perstep.models.server.errors import (
    NoAnswerError,
    RejectedError,
    RetryableError,
    classify,
    error_within,
)
from perstep.models.server.keys import key_for
from perstep.models.server.quirks import Quirks
from perstep.models.server.wire import Card, Completion, Listing, Receipt, Running, Shape
from perstep.models.usage import (
    Call,
    StopError,
    Usage,
    cut_short,
    is_dry_run,
    note_stop,
    rough_tokens,
    spend,
)

T = TypeVar("T")
S = TypeVar("S", bound=Shape)
AnyServer = TypeVar("AnyServer", bound="Server")
Body = dict[str, Any]

FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 30.0  # seconds
DEAD_AFTER = 20  # calls in a row that spent their retries
_IMAGE_TOKENS = 50_000
_TEMPLATE_TOKENS = 256  # room for what a server adds to the messages
_FOR_EVER = 1e9  # seconds
_SHORTEST_KEY = 4
_LINKED_IMAGE = re.compile(r'"(?:image_)?url": "https?://')
_BAD_KEY = re.compile(r"API key (not valid|expired)|pass a valid API key")  # Gemini's 400
_NOT_OF_ADDRESS = re.compile(r"logprobs|moderation|/responses")  # what a 403 or a 404 may be about
_starting = Lock()
_started_loop = cache(new_loop)


def connect(name: str) -> "Server":
    """Return the model at `URL#model,option=value`, having asked what the server offers."""
    return introduced(Server(*address.parse(name)))


def introduced(server: AnyServer, base: bool = False) -> AnyServer:
    """Return the server, having asked what it offers."""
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
        self.quirks = Quirks()
        self.loaded_context: int | None = None  # Ollama's, beyond which it cuts and does not refuse
        self._key = key_for(url, options)
        self._http: httpx2.AsyncClient | None = None  # if not the shared one for this URL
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
        if aliases := {f"models/{self.model}", f"{self.model}:latest"} & {*self._listed}:
            self._listed.append(self.model)  # as Gemini and Ollama list it
        if not self.model and len(cards) != 1:
            raise InputError(f"name a model, as {self.url}#NAME. {self._offer()}")
        self.model = self.model or cards[0].id
        if cards and self.model not in self._listed:  # it may be an alias
            log.warning("%s does not list %r. %s", self.url, self.model, self._offer())
        usual = cards[0] if len(cards) == 1 else self.card
        self.card = next((card for card in cards if card.id in {self.model, *aliases}), usual)
        if self.card.owned_by == "library":
            self.loaded_context = await self._ollama_context()

    async def chat(self, body: Body) -> Completion:
        """Send one chat-completions request, without streaming."""
        if is_dry_run():
            return await on_loop(self._pretend(body))
        return await self.post(f"{self.url}/chat/completions", body, Completion)

    async def post(self, url: str, body: Body, shape: type[S], *, paid: bool = True) -> S:
        """Send a request until its answer has this shape, or the retries are spent."""
        return await on_loop(self._post(url, body | {"model": self.model}, shape, paid))

    async def once(self, url: str, body: Body | None, shape: type[S]) -> S | None:
        """Try a route that the server may lack, and that costs nothing. With no body, a GET."""
        with suppress(RetryableError, ModelError, ContextOverflowError, StopError):
            return await on_loop(self._send(url, body, shape))
        return None

    async def _post(self, url: str, body: Body, shape: type[S], paid: bool) -> S:
        try:
            return await self._retrying(lambda: self._attempt(url, body, shape, paid))
        except StopError as error:
            note_stop(error)
            raise

    async def _retrying(self, attempt: Callable[[], Coroutine[Any, Any, S]]) -> S:
        """Back off exponentially. A rate limit spends no retries while other calls get through."""
        failures, answers = 0, self._answers
        while True:
            try:
                return await attempt()
            except RetryableError as fault:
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
                if call.reply_limit:
                    lower = max(1, call.reply_limit // body.get("n", 1))
                    body = body | {key: lower for key in address.LIMIT_FIELDS if key in body}
                try:
                    answer = await self._send(url, body, shape)
                except NoAnswerError:
                    if not call.reply_limit:
                        raise
                    answer = None
                except (RetryableError, ModelError, ContextOverflowError, StopError) as error:
                    call.free = not isinstance(error, RetryableError) or error.free
                    raise
                call.usage, call.answered = answer.used if answer else None, True
        if answer is None or (call.reply_limit and answer.is_cut):
            raise cut_short()
        self._answers, self._given_up = self._answers + 1, 0
        return answer

    @asynccontextmanager
    async def _paying(self, most: Usage | None) -> AsyncIterator[Call]:
        """Keep to `max_cost`, and to a search's budget, which pays for all that is billed."""
        async with budget.writing(None, (), sum(most or ())) as share:
            limit = asyncio.timeout(min(share.deadline - time.monotonic(), _FOR_EVER))
            paid = spend(self.model, self.options.prices, most, may_shorten=True)
            try:
                async with limit, paid as call:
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
                response = await (self._http or _client(self.url)).request(
                    "GET" if body is None else "POST",
                    url,
                    json=body,
                    params=(self.options.query or None) if url.startswith(self.url) else None,
                    headers=self._key.headers,
                    # Only `authorization` is dropped on the way to another host.
                    follow_redirects="api-key" not in self._key.headers,
                )
        except TimeoutError:
            raise RetryableError(f"no answer in {seconds:g} s", free=False) from None
        except (httpx2.HTTPError, OSError) as error:
            unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            text = self._masked(str(error) or type(error).__name__)
            raise RetryableError(text, free=unsent) from None
        except (TypeError, ValueError) as error:
            raise ModelError(f"the request is not JSON: {self._masked(str(error))}") from None
        if not response.is_success or self._holds_error(response, shape):
            limit = _limit(body) if body and issubclass(shape, Completion) else 0
            raise self._fault(response, limit, is_listing=body is None)
        return self._read(response.content, shape)

    def _holds_error(self, response: httpx2.Response, shape: type[Shape]) -> bool:
        with suppress(ValueError):
            if issubclass(shape, Completion) and b'"error"' in response.content:
                return bool(error_within(parse_json(response.content)))
        return False

    def _read(self, raw: bytes, shape: type[S]) -> S:
        try:
            is_plain = shape is Receipt and not raw.lstrip().startswith(b"{")
            return shape.model_validate({} if is_plain else parse_json(raw))
        except ValueError as error:
            why = explain(error) if isinstance(error, ValidationError) else "not JSON"
            start = self._masked(raw.decode(errors="replace"))[:200]
            why = why.partition(", got ")[0]
            broken = f"a broken answer ({why}): {start!r}"
            raise RetryableError(broken, free=False, status=200) from None

    def _fault(self, response: httpx2.Response, limit: int, is_listing: bool) -> Exception:
        status, text = response.status_code, self._masked(response.text)
        body: Any = text
        with suppress(ValueError):
            body = parse_json(text.encode())
        if response.is_success:
            status, body = error_within(body) or (502, body)
        if status == 401 or (status == 400 and _BAD_KEY.search(text)):
            return StopError(self._key.complaint(self.url))
        fault = classify(self.url, status, body, response.headers, limit)
        if isinstance(fault, RetryableError) and fault.wait:  # it holds for every call
            self._not_before = max(self._not_before, time.monotonic() + fault.wait)
        is_optional = is_listing or response.url.path.endswith(("/responses", "/tokenize"))
        if isinstance(fault, RejectedError) and not is_optional and self._is_misaddressed(fault):
            return StopError(f"{fault}\nCheck the URL, the model and the key. {self._offer()}")
        return fault

    def _is_misaddressed(self, fault: RejectedError) -> bool:
        if self._answers or _NOT_OF_ADDRESS.search(fault.cause):
            return False
        is_unlisted = bool(self._listed) and self.model not in self._listed
        is_named = self.model in fault.cause and "max_" not in fault.cause
        return fault.status in (403, 404, 405, 501) or (is_unlisted and is_named)

    def _giving_up(self, fault: RetryableError, attempts: int) -> Exception:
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
            except RetryableError as error:
                fault = error
            except (ModelError, ContextOverflowError):
                return []
            except StopError:
                if self.model and self._key.value:  # a key may be good for chat alone
                    return []
                raise
        if self.model and fault.status:
            return []
        raise InputError(f"cannot reach a model server at {self.url}: {fault}")

    async def _ollama_context(self) -> int | None:
        """Ollama tells it only of a model in memory. A request with no prompt loads one."""
        if not is_dry_run():
            await self.once(f"{self.root}/api/generate", {"model": self.model}, Shape)
        running = await self.once(f"{self.root}/api/ps", None, Running)
        sizes = {model.name: model.context_length for model in running.models} if running else {}
        return sizes.get(self.card.id)

    async def _pretend(self, body: Body) -> Completion:
        most = self._most(body)
        prompt = json.dumps([body.get("messages"), body.get("tools")], ensure_ascii=False)
        usage = Usage(rough_tokens(prompt), most.output_tokens if most else 0)
        async with spend(self.model, self.options.prices, most) as call:
            call.usage, call.answered = usage, True
        return Completion.of("", usage)

    def _most(self, body: Body) -> Usage | None:
        limit = _limit(body) or self.max_context
        return Usage(most_input_tokens(body), limit * body.get("n", 1)) if limit else None

    def _offer(self) -> str:
        if not self._listed:
            return "It lists no models." + " Most such URLs end in /v1." * ("/v1" not in self.url)
        nearest = get_close_matches(self.model, self._listed, n=8, cutoff=0)
        more = f" and {len(self._listed) - 8} more" * (len(self._listed) > 8)
        return f"It lists {', '.join(sorted(nearest))}{more}."

    def _masked(self, text: str) -> str:
        key = self._key.value
        return text.replace(key, "[key]") if len(key) > _SHORTEST_KEY else text


def most_input_tokens(body: Body) -> int:
    """Bound a request's tokens. No token of text is shorter than a byte.

    A plain picture can have fewer bytes than tokens, so each image adds a generous allowance.
    """
    words, embedded = media.without_images(json.dumps(body, ensure_ascii=False))
    images = embedded + len(_LINKED_IMAGE.findall(words))
    return len(words.encode(errors="replace")) + images * _IMAGE_TOKENS + _TEMPLATE_TOKENS


def _limit(body: Body) -> int:
    return next((body[key] for key in address.LIMIT_FIELDS if body.get(key)), 0)


def _backoff(failures: int) -> float:
    longest = min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 16), LONGEST_BACKOFF)
    return longest * random.SystemRandom().uniform(0.5, 1)  # environments may seed the global one


@cache
def _client(url: str) -> httpx2.AsyncClient:
    """Each server has its own connections and cookies."""
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
    return httpx2.AsyncClient(timeout=httpx2.Timeout(None, connect=10), limits=limits)


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _started_loop()
