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
from perstep.models.usage import OverBudgetError
from perstep.rollout.play import RefusedError
from perstep.serve import completions, hosts, responses
from perstep.serve.ask import Ask, Dialect, RequestError
from perstep.serve.notes import Note

MOST_BYTES = 32 * 2**20
MOST_DEPTH = 64
MOST_CONNECTIONS = 4096
GRACE = 5  # seconds that requests get to finish when the server stops

_DIALECTS: dict[str, Dialect] = {completions.PATH: completions, responses.PATH: responses}
_PATH = re.compile(
    r"(/episodes/(?P<episode>[^/]{1,200}))?/v1(/roles/(?P<role>[^/]{1,200}))?/+"
    r"(?P<route>chat/completions|responses|feedback|models)/?"
)
_GONE = 499


class Backend(Protocol):
    """What answers. Each method may raise `RequestError`."""

    async def answer(self, ask: Ask) -> Response:
        """Reply. This is cancelled if the client goes away."""

    async def models(self) -> Response: ...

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
        try:
            self._admit(request)
            return await self._route(request)
        except ClientDisconnect:
            return Response(status_code=_GONE)
        except Exception as error:
            refused = refusal(error)
            retry = {"x-should-retry": "false"} if refused.status < 500 else {}
            return as_json({"error": refused.error}, refused.status, retry)

    def _admit(self, request: Request) -> None:
        """A page of another site cannot know the token, so with one any Host will do."""
        if self._token:
            given = request.headers.get("authorization", "").encode()
            if not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
                raise RequestError("give PERSTEP_TOKEN as the API key", 401, "invalid_api_key")
        elif reason := hosts.foreign(request.headers, self._host):
            raise RequestError(reason, 403)

    async def _route(self, request: Request) -> Response:
        if not (path := _PATH.fullmatch(request.scope["path"])):
            raise RequestError(
                "the routes are /v1/{chat/completions,responses,feedback,models}", 404
            )
        episode, role, route = path["episode"], path["role"], path["route"]
        if request.method != (method := "GET" if route == "models" else "POST"):
            raise RequestError(f"/v1/{route} takes {method}", 405)
        if route == "models":
            return await self._backend.models()
        body = await _body(request)
        if route == "feedback":
            return as_json(self._backend.note(episode, Note.of(body)))
        ask = _ask(_DIALECTS[route], body, episode, role)
        return await _while_connected(request, self._backend.answer(ask))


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


def as_json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def model_list(name: str) -> Response:
    model = {"id": name, "object": "model", "created": 0, "owned_by": "perstep"}
    return as_json({"object": "list", "data": [model]})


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
    if not given:
        raise RequestError("the request has no messages")
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in given]
    return Ask(dialect, body, episode, role, messages, tools)


async def _while_connected(request: Request, answer: Coroutine[Any, Any, Response]) -> Response:
    work, gone = asyncio.create_task(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else Response(status_code=_GONE)
    finally:
        work.cancel()
        gone.cancel()
