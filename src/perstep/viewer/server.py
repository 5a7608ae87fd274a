"""The page and its JSON routes, for this machine's browser and no other site."""

import ipaddress
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any

import fastapi
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from perstep.errors import InputError, explain
from perstep.formats.ratings import Rating
from perstep.viewer import page
from perstep.viewer.index import Query
from perstep.viewer.library import Library

PORT = 7878
MOST_BYTES = 2**20  # in one rating

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # the page itself carries the rest
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create(library: Library, host: str) -> FastAPI:
    """Return the app, to be served at `host`."""
    app, html = FastAPI(openapi_url=None), page.html()

    @app.middleware("http")
    async def guard(request: Request, call: Callable[[Request], Awaitable[Response]]) -> Response:
        reason = refusal(request.method, request.url.path, request.headers, host)
        response = _json({"error": reason}, 403) if reason else await call(request)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: ValidationError) -> Response:
        return _json({"error": explain(error)}, 400)

    @app.get("/")
    def home() -> Response:
        return Response(html, media_type="text/html")

    @app.get("/api/state")
    def state() -> Response:
        return _answer(library.state)

    @app.get("/api/curves")
    def curves() -> Response:
        return _answer(library.curves)

    @app.get("/api/episodes")
    def episodes(query: Annotated[Query, fastapi.Query()]) -> Response:
        return _answer(library.episodes, query)

    @app.get("/api/episode")
    def episode(key: str) -> Response:
        return _answer(library.episode, key)

    @app.get("/api/group")
    def group(key: str) -> Response:
        return _answer(library.group, key)

    @app.post("/api/rating")
    def rate(key: str, fingerprint: str, rating: Rating) -> Response:
        return _answer(library.rate, key, rating, fingerprint)

    return app


def refusal(method: str, path: str, headers: Mapping[str, str], host: str) -> str | None:
    """Return why a request is refused, or None.

    Another site can point a name of its own at this machine, but not a bare address. So the Host
    must be an address or a name that we know, and any Origin must be that same Host.
    """
    asked = headers.get("host", "").lower()
    name = asked[1:].partition("]")[0] if asked.startswith("[") else asked.partition(":")[0]
    is_ours = is_loopback(name) or name == host.lower()
    if not is_ours and (is_loopback(host) or _address(name) is None):
        return f"this page is not served as {name!r}"
    is_foreign = headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    origins = (None, f"http://{asked}", f"https://{asked}")
    if headers.get("origin") not in origins or (is_foreign and path != "/"):
        return "requests from other sites are refused"
    if method == "POST":
        if headers.get("content-type", "").partition(";")[0] != "application/json":
            return "a rating must be sent as application/json"
        if not (size := headers.get("content-length", "")).isdecimal() or int(size) > MOST_BYTES:
            return f"a rating must state its length, and have at most {MOST_BYTES:,} bytes"
    return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def listen(host: str, port: int | None) -> socket.socket:
    """Open the port. If none is asked for, that is the usual one, or else any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((host, PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"cannot listen on {host}, port {port or PORT}: {cause}") from error


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def server(library: Library, host: str) -> uvicorn.Server:
    """Return a server to be run on the socket from `listen`."""
    app = create(library, host)
    return uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _answer(question: Callable[..., Any], *arguments: Any) -> Response:
    try:
        return _json(question(*arguments))
    except InputError as error:
        return _json({"error": str(error)}, 400)
    except OSError as error:
        return _json({"error": f"{error.filename or 'the disk'}: {error.strerror}"}, 500)


def _json(value: Any, status: int = 200) -> Response:
    return Response(page.as_json(value), status, media_type="application/json")
