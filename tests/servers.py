"""A scripted OpenAI-compatible server on loopback, which fails on request."""

import asyncio
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from uuid import uuid4

import pytest

from perstep.api.rollouts import policy_of
from perstep.core.settings import RunSettings


class Raw(NamedTuple):
    """A response as it is sent. A body that is not bytes is sent as JSON."""

    status: int
    body: object = b""
    headers: dict | None = None


HANG = object()  # never answers
DROP = object()  # closes the connection without a word
CUT = Raw(200, b'{"choices": [{"mess', {"Content-Length": "500"})
MALFORMED = Raw(200, b"<html>Bad gateway</html>")
EMPTY = Raw(200, {"choices": []})


def error(status, message="it went wrong", code=None, retry_after=None):
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Raw(status, {"error": {"message": message, "code": code}}, headers)


def completion(message, usage=(10, 5), finish_reason="stop", **choice):
    """A chat completion that holds this text or message."""
    message = {"content": message} if isinstance(message, str) else message
    choice |= {"message": {"role": "assistant"} | message, "finish_reason": finish_reason}
    body = {"id": "c", "object": "chat.completion", "created": 0, "model": "fake"}
    if usage:
        body["usage"] = {
            "prompt_tokens": usage[0],
            "completion_tokens": usage[1],
            "total_tokens": sum(usage),
        }
    return body | {"choices": [{"index": 0} | choice]}


class FakeServer:
    """`reply` gets each POST's body, and returns text, a message, a completion, or a fault.

    A list is answered in turn, and its last entry from then on. `requests` holds the bodies,
    `headers` and `times` what came with them, and `most` how many were once open together.
    `routes` has what answers a path that ends otherwise, and `paths` all that were asked for,
    with `all_headers` beside them.
    """

    def __init__(self, reply="ok", models=("fake",), key=None, routes=None, **card):
        self.reply, self.key, self.routes, self.paths = reply, key, routes or {}, []
        self.models = Raw(200, {"data": [{"id": name} | card for name in models or ()]})
        if models is None:
            self.models = error(404, "no such route")
        self.requests, self.headers, self.times, self.all_headers = [], [], [], []
        self.most = self._open = 0
        self._lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.fake = self
        self.root = f"/{uuid4().hex[:8]}/v1"  # a port may come again, and helpers are opened once
        self.url = f"http://127.0.0.1:{self._http.server_port}{self.root}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def answer(self, body, headers):
        with self._lock:
            turn = len(self.requests)
            self.requests.append(body)
            self.headers.append(headers)
            self.times.append(time.monotonic())
            self._open += 1
            self.most = max(self.most, self._open)
        try:
            reply = self.reply
            reply = reply[min(turn, len(reply) - 1)] if isinstance(reply, list) else reply
            reply = reply(body) if callable(reply) else reply
        finally:
            with self._lock:
                self._open -= 1
        if not isinstance(reply, str | dict):
            return reply
        is_whole = isinstance(reply, dict) and "choices" in reply
        return Raw(200, reply if is_whole else completion(reply))


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(self._routed(None) or self._refusal("/models") or self.server.fake.models)

    def do_POST(self):
        with suppress(ValueError):  # the client left in mid-request
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            other = self._routed(body) or self._refusal("/chat/completions")
            self._send(other or self.server.fake.answer(body, self.headers))

    def _routed(self, body):
        fake = self.server.fake
        fake.paths.append(self.path)
        fake.all_headers.append(self.headers)
        self.path = self.path.partition("?")[0]
        for route, answer in fake.routes.items():
            if self.path.endswith(route) and not self.path.endswith("/chat/completions"):
                return raw if isinstance(raw := answer(body), Raw) else Raw(200, raw)
        return None

    def _refusal(self, route):
        key, given = self.server.fake.key, self.headers["Authorization"]
        if key and given != f"Bearer {key}":
            return error(401, f"Incorrect API key provided: {given}")
        return None if self.path == self.server.fake.root + route else error(404, "no such route")

    def _send(self, raw):
        if raw is HANG:
            self.server.fake.closing.wait()
        if raw is HANG or raw is DROP:
            return
        body = raw.body if isinstance(raw.body, bytes) else json.dumps(raw.body).encode()
        usual = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        with suppress(OSError):
            self.send_response(raw.status)
            for name, value in (usual | (raw.headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def quick(monkeypatch, tmp_path):
    """Short waits between retries, no key, and a cache of the test's own."""
    monkeypatch.setattr("perstep.models.server.client.FIRST_BACKOFF", 0.001)
    monkeypatch.setattr("perstep.models.server.client.LONGEST_BACKOFF", 0.01)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def act(url, messages, tools=(), choices=None, **settings):
    """Return one step of the policy at a URL."""
    with policy_of(RunSettings(model=url, **settings)).conversation(0) as take:
        return asyncio.run(take(messages, list(tools), choices))


class Listener:
    """A port on loopback that notes every connection, and answers none."""

    def __enter__(self):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setblocking(False)
        self.url, self.visits = f"http://127.0.0.1:{self._socket.getsockname()[1]}/", []
        return self

    def __exit__(self, *_):
        with self._socket, suppress(BlockingIOError):
            self.visits.append(self._socket.accept())
