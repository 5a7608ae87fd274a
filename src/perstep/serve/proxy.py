"""The backend that stands before another server, and relays its answers byte for byte."""

import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from functools import partial

import httpx2
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from perstep.core.episode import Message, Step, content_of
from perstep.core.errors import InputError, log
from perstep.core.files import parse_json
from perstep.core.loading import describe
from perstep.core.settings import PolicySettings
from perstep.formats.credentials import masked
from perstep.formats.records import Object
from perstep.formats.values import usage
from perstep.models.server import address
from perstep.models.server.keys import key_for
from perstep.models.usage import Call, Usage, cut_short, require_prices, spend, step_meta
from perstep.serve import bounds, completions, messages
from perstep.serve.ask import DONE, Ask, Envelope, RequestError
from perstep.serve.endpoint import COUNT, error_event
from perstep.serve.notes import Note
from perstep.serve.recorder import Recorder

_RELAYED = (
    *("content-type", "retry-after", "x-ratelimit-", "x-request-id", "x-should-retry"),
    *("anthropic-ratelimit-", "request-id"),
)
_OPTIONS = {"key_env", "timeout", "input_price", "output_price", "api_version"}
_Read = Callable[[], Object | None]


class Proxy:
    """Only the key is replaced, and the model if the URL names one. Retries are the client's.

    Under a budget, a request is given a limit if it has none, and a stream is asked for its usage.
    """

    def __init__(
        self, name: str, recorder: Recorder, settings: PolicySettings, has_budget: bool
    ) -> None:
        self._url, self._model, options = address.parse(name)
        if unused := options.model_fields_set - _OPTIONS:
            raise InputError(f"serve relays each request as it comes, so {min(unused)} has no use")
        require_prices(self._model or "MODEL", options.prices)
        self._key, self._prices = key_for(self._url, options), options.prices
        self._recorder, self._has_budget = recorder, has_budget
        adds_limit = has_budget or settings.max_tokens
        self._usual_limit = settings.reply_tokens(thinks=True) if adds_limit else None
        self._client = httpx2.AsyncClient(
            base_url=self._url,
            params=options.query,
            timeout=httpx2.Timeout(options.timeout, connect=10),
            limits=httpx2.Limits(max_connections=None),
        )

    async def answer(self, ask: Ask) -> Response:
        async with AsyncExitStack() as held:
            body, call = await self._admit(ask, held)
            request = self._request(ask.dialect.PATH, ask.envelope, body)
            record = partial(self._record, ask, call, time.time())
            with self._reaching(call):
                answer = await self._client.send(request, stream=True)
                held.push_async_callback(answer.aclose)
                call.answered, call.free = answer.is_success, not answer.is_success
                if answer.is_success and "event-stream" in answer.headers.get("content-type", ""):
                    hides_usage = body.get("stream_options") != ask.body.get("stream_options")
                    relay = aclosing(self._relay(ask, answer, record, hides_usage))
                    chunks = await held.enter_async_context(relay)
                    return _Stream(chunks, _headers(answer), held.pop_all())
                await answer.aread()
            if answer.is_success:
                record(lambda: parse_json(answer.content))
            return self._whole(answer)

    async def count(self, ask: Ask) -> Response:
        return await self._free(self._request(COUNT, ask.envelope, self._body(ask)))

    async def models(self, envelope: Envelope) -> Response:
        return await self._free(self._request("models", envelope))

    def note(self, episode: str | None, note: Note) -> Object:
        return self._recorder.note(episode, note)

    def _body(self, ask: Ask) -> Object:
        return ask.body | ({"model": self._model} if self._model else {})

    def _request(self, path: str, envelope: Envelope, body: Object | None = None) -> httpx2.Request:
        """A server of Anthropic's API may want its key in either header, and may be named without
        /v1, as its own clients name it.
        """
        headers, query = dict(self._key.headers), {}
        if path.startswith(messages.PATH) or (path == "models" and envelope.headers):
            key = {"x-api-key": self._key.value} if self._key.value else {}
            headers |= messages.VERSION | dict(envelope.headers) | key
            query = dict(envelope.query)
            path = path if self._url.endswith("/v1") else f"v1/{path}"
        if body is None:
            return self._client.build_request("GET", path, params=query, headers=headers)
        headers["content-type"] = "application/json"
        content = json.dumps(body)
        return self._client.build_request(
            "POST", path, content=content, params=query, headers=headers
        )

    async def _free(self, request: httpx2.Request) -> Response:
        """Relay a request that costs nothing, and is not recorded."""
        with self._reaching():
            return self._whole(await self._client.send(request))

    async def _admit(self, ask: Ask, held: AsyncExitStack) -> tuple[Object, Call]:
        """Return what to send, once it can be recorded and paid for."""
        if not (is_recalled := self._recorder.recall(ask)):
            log.warning("A request follows a response that is not open here: it lacks its history.")
        ask.tools = [tool if "function" in tool else masked(tool)[0] for tool in ask.tools]
        body = self._body(ask)
        field = bounds.limit_field(ask, self._url)
        if adds_limit := bool(self._usual_limit) and not bounds.has_limit(ask):
            body[field] = self._usual_limit
        if self._has_budget and ask.streams and ask.dialect is completions:
            if not isinstance(asked := body.get("stream_options") or {}, dict):
                raise RequestError("stream_options must be an object")
            body["stream_options"] = asked | {"include_usage": True}
        most = bounds.most_usage(ask, body, is_recalled) if self._has_budget else None
        paying = spend(self._model or self._url, self._prices, most, may_shorten=adds_limit)
        with self._recorder.watching_ledger():
            call = await held.enter_async_context(paying)
        call.free = True
        self._recorder.require_writable()
        if call.reply_limit:
            body[field] = call.reply_limit // bounds.choices(body)
            if not body[field]:
                raise cut_short()
        call.free = False
        return body, call

    async def _relay(
        self, ask: Ask, answer: httpx2.Response, record: Callable[[_Read], None], hides_usage: bool
    ) -> AsyncGenerator[bytes | str]:
        """Record before the last event is passed on, so that feedback may follow at once."""
        events: list[Object] = []
        rest, is_recorded = b"", False
        try:
            with self._reaching():
                async for chunk in answer.aiter_bytes():
                    *lines, rest = (rest + chunk).split(b"\n")
                    read = list(map(_event, lines))
                    events.extend(new := list(filter(None, read)))
                    if not is_recorded and any(map(ask.dialect.is_last, new)):
                        is_recorded = True
                        record(lambda: ask.dialect.gathered(events))
                    yield b"".join(
                        line + b"\n"
                        for line, one in zip(lines, read, strict=True)
                        if not (hides_usage and one.get("usage") and not one.get("choices"))
                    )
                yield rest
        except RequestError as error:
            yield "\n\n" + error_event(ask.dialect, error)
        finally:
            if not is_recorded:
                with suppress(RequestError):  # the server is stopping, and will say why
                    record(lambda: ask.dialect.gathered(events))

    def _record(self, ask: Ask, call: Call, started: float, read: _Read) -> None:
        """The client gets its answer even if we can make nothing of it."""
        try:
            if not (answer := read()) or not (choices := ask.dialect.said(answer)):
                raise ValueError("it stops short of a whole reply")
            if counts := usage(answer.get("usage")):
                call.usage = Usage(**counts["usage"])
            about: Object = {"started": round(started, 3)}
            about["seconds"] = round(time.time() - started, 3)
            if isinstance(model := answer.get("model") or self._body(ask).get("model"), str):
                about["model"] = model
            steps = [
                Step(
                    action=_with_start(message, ask.start),
                    meta=about | step_meta(None if number else call.usage, self._prices, ending),
                )
                for number, (message, ending) in enumerate(choices)
            ]
            self._recorder.add(ask, steps, str(answer.get("id") or ask.id))
        except RequestError:
            raise
        except Exception as error:
            log.warning("An answer was relayed but not recorded: %s", describe(error))

    def _whole(self, answer: httpx2.Response) -> Response:
        if answer.status_code == 401:  # its text may quote part of the key
            raise RequestError(self._key.complaint(self._url), 401)
        content = answer.content
        if self._key.value and not answer.is_success:
            content = content.replace(self._key.value.encode(), b"[key]")
        return Response(content, answer.status_code, _headers(answer))

    @contextmanager
    def _reaching(self, call: Call | None = None) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            if call and isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                call.free = True
            raise RequestError(f"no answer from {self._url}: {type(error).__name__}", 502) from None


class _Stream(StreamingResponse):
    """Lets go of what it holds however it ends, even if its client left before the first chunk."""

    def __init__(
        self, chunks: AsyncGenerator[bytes | str], headers: dict[str, str], held: AsyncExitStack
    ) -> None:
        super().__init__(chunks, headers=headers)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


def _with_start(reply: Message, start: str) -> Message:
    return reply | {"content": start + content_of(reply)} if start else reply


def _headers(answer: httpx2.Response) -> dict[str, str]:
    return {name: value for name, value in answer.headers.items() if name.startswith(_RELAYED)}


def _event(line: bytes) -> Object:
    """Return the object in a line of a stream, or an empty one."""
    if line.startswith(b"data:"):
        with suppress(ValueError):
            data = line[5:].strip()
            if isinstance(value := DONE if data == b"[DONE]" else parse_json(data), dict):
                return value
    return {}
