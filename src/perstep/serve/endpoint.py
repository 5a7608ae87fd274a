"""The HTTP routes: who may ask, how much, and how an answer or an error gets back."""

import asyncio
import hmac
import json
import re
import socket
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from perstep.core.errors import InputError, log
from perstep.core.files import parse_json
from perstep.core.loading import describe
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.formats.conversation.messages import tool_schemas
from perstep.formats.records import Object
from perstep.formats.values import rest
from perstep.models.usage import OverBudgetError
from perstep.rollout.play import RefusedError
from perstep.serve import completions, hosts, messages, responses
from perstep.serve.ask import Ask, Dialect, Envelope, RequestError, event
from perstep.serve.notes import Note

MOST_BYTES = 32 * 2**20
MOST_DEPTH = 64
MOST_CONNECTIONS = 4096
GRACE = 5  # seconds that requests get to finish when the server stops

COUNT = f"{messages.PATH}/count_tokens"

_DIALECTS: dict[str, Dialect] = {
    completions.PATH: completions,
    responses.PATH: responses,
    messages.PATH: messages,
    COUNT: messages,
}
_ROUTES = [*_DIALECTS, "feedback", "models"]
_PATH = re.compile(  # OpenAI's clients want /v1 in the base URL, and Anthropic's add it to theirs
    r"(/episodes/(?P<episode>[^/]{1,200}))?(/v1)?(/roles/(?P<role>[^/]{1,200}))?(/+v1)?/+"
    rf"(?P<route>{'|'.join(_ROUTES)})/?"
)
_HEADERS = ("anthropic-version", "anthropic-beta")
_QUERY = ("beta", "limit", "after_id", "before_id")
_GONE = 499


class Backend(Protocol):
    """What answers. Each method may raise `RequestError`."""

    async def answer(self, ask: Ask) -> Response:
        """Reply. This is cancelled if the client goes away."""

    async def count(self, ask: Ask) -> Response:
        """Say how many tokens a request has, as `token_count` does."""

    async def models(self, envelope: Envelope) -> Response: ...

    def note(self, episode: str | None, note: Note) -> Object:
        """Take feedback, and say where it went."""


class Server(uvicorn.Server):
    """A backend behind the routes, on an open socket. It leaves signals to its owner.

    Connections are not kept. The Agents SDK pools them for the whole process, and one that was
    opened on one episode's event loop would break another's.
    """

    def __init__(
        self, backend: Backend, listener: socket.socket, host: str, token: str | None = None
    ) -> None:
        self._backend, self._listener, self._host, self._token = backend, listener, host, token
        self.url = hosts.url(listener)
        app = FastAPI(openapi_url=None)
        app.add_route("/{path:path}", self._respond, methods=["GET", "POST", "PUT", "DELETE"])
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="critical",
            lifespan="off",
            headers=[("connection", "close")],
            limit_concurrency=MOST_CONNECTIONS,
            timeout_graceful_shutdown=GRACE,
        )
        super().__init__(config)

    async def listen(self) -> None:
        """Answer until `should_exit` is set."""
        await self.serve([self._listener])

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def _respond(self, request: Request) -> Response:
        path = _PATH.fullmatch(request.scope["path"])
        try:
            self._admit(request)
            if not path:
                raise RequestError(f"the routes are /v1/{{{','.join(_ROUTES)}}}", 404)
            return await self._route(request, **path.groupdict())
        except ClientDisconnect:
            return Response(status_code=_GONE)
        except Exception as error:
            refused = refusal(error)
            retry = {"x-should-retry": "false"} if refused.status < 500 else {}
            usual: Dialect = messages if _HEADERS[0] in request.headers else completions
            dialect = _DIALECTS.get(path["route"], usual) if path else usual
            return as_json(_error(dialect, refused), refused.status, retry)

    def _admit(self, request: Request) -> None:
        """A page of another site cannot know the token, so with one any Host will do."""
        if self._token:
            keys = {"authorization": f"Bearer {self._token}", "x-api-key": self._token}
            if not any(
                hmac.compare_digest(request.headers.get(header, "").encode(), key.encode())
                for header, key in keys.items()
            ):
                raise RequestError("give PERSTEP_TOKEN as the API key", 401, "invalid_api_key")
        elif reason := hosts.foreign(request.headers, self._host):
            raise RequestError(reason, 403)

    async def _route(
        self, request: Request, route: str, episode: str | None, role: str | None
    ) -> Response:
        if request.method != (method := "GET" if route == "models" else "POST"):
            raise RequestError(f"/v1/{route} takes {method}", 405)
        if route == "models":
            return await self._backend.models(_envelope(request))
        body = await _body(request)
        if route == "feedback":
            return as_json(self._backend.note(episode, Note.of(body)))
        ask = _ask(_DIALECTS[route], body, episode, role)
        ask.envelope = _envelope(request)
        reply = self._backend.count if route == COUNT else self._backend.answer
        return await _while_connected(request, reply(ask))


def refusal(error: Exception) -> RequestError:
    """Return any error as a client is told of it."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ContextOverflowError):
        return RequestError(f"the context is full: {error}", code="context_length_exceeded")
    if isinstance(error, OverBudgetError):
        return RequestError(str(error), 402, "insufficient_quota")
    if isinstance(error, InputError):
        return RequestError(str(error))
    if isinstance(error, RefusedError):
        return RequestError(str(error), code="refused")
    if isinstance(error, ModelError):
        return RequestError(str(error), 502)
    log.warning("A request failed: %s", describe(error))
    return RequestError(describe(error), 500)


def error_event(dialect: Dialect, error: Exception) -> str:
    """Return the event that ends a stream which has failed."""
    body = _error(dialect, refusal(error))
    return event(body, body.get("type"))


def _error(dialect: Dialect, refused: RequestError) -> Object:
    return messages.error(refused) if dialect is messages else {"error": refused.error}


def as_json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def model_list(name: str) -> Response:
    """Return a list that has both OpenAI's keys and Anthropic's."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "perstep"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    page = {"has_more": False, "first_id": name, "last_id": name}
    return as_json({"object": "list", "data": [model | {"lifecycle": "active"}]} | page)


def token_count(count: int) -> Response:
    return as_json({"input_tokens": count})


def _envelope(request: Request) -> Envelope:
    headers = {name: ",".join(request.headers.getlist(name)) for name in _HEADERS}
    if not all(value.isascii() for value in headers.values()):
        raise RequestError(f"the headers {' and '.join(_HEADERS)} must be ASCII")
    query = {name: request.query_params.get(name) for name in _QUERY}
    return Envelope(rest(headers), rest(query))


async def _body(request: Request) -> Object:
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise RequestError("send the request with Content-Type: application/json", 415)
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MOST_BYTES:
            raise RequestError(f"a request has at most {MOST_BYTES:,} bytes", 413)
    try:
        body = parse_json(bytes(raw))
    except ValueError as error:
        raise RequestError(f"the request is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise RequestError("the request must be a JSON object")
    if _is_deeper(body, MOST_DEPTH):
        raise RequestError(f"a request is nested at most {MOST_DEPTH} levels deep")
    return body


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in items)


def _ask(dialect: Dialect, body: Object, episode: str | None, role: str | None) -> Ask:
    try:
        given = dialect.messages(body)
        tools = tool_schemas(body.get("tools") or body.get("functions"))
    except (ValueError, TypeError) as error:
        raise RequestError(str(error).partition(";")[0]) from error  # the rest is advice for logs
    given, start = messages.split_prefill(given) if dialect is messages else (given, "")
    if not given:
        raise RequestError("the request has no messages")
    shown = [m | {"role": "system"} if m["role"] == "developer" else m for m in given]
    return Ask(dialect, body, episode, role, shown, tools, start)


async def _while_connected(request: Request, answer: Coroutine[Any, Any, Response]) -> Response:
    work, gone = asyncio.create_task(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else Response(status_code=_GONE)
    finally:
        work.cancel()
        gone.cancel()
