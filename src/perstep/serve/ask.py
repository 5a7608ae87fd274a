"""A request for a reply, whichever API it came through."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from perstep.core.episode import Message, Tool
from perstep.formats.records import Object

DONE: Object = {"type": "[DONE]"}
"""Stands for the line that ends a chat stream, which is not JSON."""


class RequestError(Exception):
    """Why a request gets no answer, and its HTTP status."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.error: Object = {"message": message, "type": kind, "param": None, "code": code}


class Reply(NamedTuple):
    """A message, the tokens that were read and written for it, and whether a limit cut it."""

    message: Message
    usage: tuple[int, int] = (0, 0)
    cut: bool = False
    stop: str | None = None  # the stop string that ended it
    logprobs: Sequence[Object] | None = None


class Writer(Protocol):
    """Writes the answer to one request: whole, or as server-sent events."""

    def whole(self, replies: Sequence[Reply]) -> Object: ...

    def thought(self, choice: int, text: str) -> Iterator[str]:
        """Yield the events for more of a reply's reasoning."""

    def piece(self, choice: int, text: str, logprobs: Sequence[Object] = ()) -> Iterator[str]:
        """Yield the events for more of a reply's text."""

    def end(self, replies: Sequence[Reply]) -> Iterator[str]:
        """Yield the events that follow all the text."""


class Dialect(Protocol):
    """One of the APIs, as a module."""

    PATH: str
    ID: str

    def messages(self, body: Object) -> list[Message]: ...

    def options(self, body: Object) -> Object:
        """Return a body with its options as Chat Completions names them, or refuse it."""

    def writer(self, ask: "Ask", model: str) -> Writer: ...

    def said(self, answer: Object) -> list[tuple[Message, str | None]]:
        """Return each choice of another server's answer, and its `finish_reason`."""

    def is_last(self, event: Object) -> bool:
        """Say whether another server's event ends its stream."""

    def gathered(self, events: Sequence[Object]) -> Object | None:
        """Return the answer that another server's events add up to, or None if they stop short."""


class Envelope(NamedTuple):
    """Those of a request's headers and query that say what it means. None is ever stored."""

    headers: Mapping[str, str] = {}
    query: Mapping[str, str] = {}


@dataclass(eq=False)
class Ask:
    """`episode` and `role` come from the URL. `messages` and `tools` have the record's shape.

    `start` is a prefill: words that the reply goes on from. The reply's message includes them.
    """

    dialect: Dialect
    body: Object
    episode: str | None
    role: str | None
    messages: list[Message]
    tools: list[Tool]
    start: str = ""
    envelope: Envelope = field(default_factory=Envelope)
    id: str = ""
    created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self.id = self.dialect.ID + secrets.token_hex(12)

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))


def event(data: Any, name: str | None = None) -> str:
    """Return one server-sent event."""
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n"
