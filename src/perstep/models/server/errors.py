"""What a failed request means: try again, fail this call, or stop the run."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from perstep.core.episode import canonical
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.models.usage import StopError

LONGEST_WAIT = 600  # seconds
SHORTEST_LIMIT = 64  # tokens, below which a refused limit on the reply is not lowered

_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|maximum (model|prompt|allowed( input)?) length"
    r"|(prompt|input) is too long|input token count .*exceeds",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance is too low")
_RATE_LIMIT = re.compile(r"rate.limit|tokens per (min|hour|day)", re.IGNORECASE)
_OVER_RATE = re.compile(r"Limit:? (\d+), Requested:? ~?(\d+)")
_REPLY_LIMIT = re.compile(r"max_?(completion_|output_?)?tokens", re.IGNORECASE)
_CEILING = re.compile(r"less than or equal|supports at most|allowed number of output|range|<=")
_WITH_REPLY = re.compile(r"max_(new_)?tokens|completion|output")


class RetryableError(Exception):
    """A fault that may be gone at the next attempt. A `free` one cannot have been billed."""

    def __init__(
        self, cause: str, *, free: bool, status: int | None = None, wait: float | None = None
    ) -> None:
        super().__init__(cause)
        self.free, self.status, self.wait = free, status, wait


class RejectedError(ModelError):
    """The server refused this request, and would again."""

    def __init__(self, message: str, status: int, cause: str) -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


class ReplyLimitError(ModelError):
    """The limit on the reply is too high for the `bound` named. One that `fits` may be taken."""

    def __init__(self, message: str, fits: int, bound: Literal["model", "context", "rate"]) -> None:
        super().__init__(message)
        self.fits, self.bound = fits, bound


class NoAnswerError(ModelError):
    """The model was paid, but what came back is not its answer to the prompt."""


class UnfinishedError(NoAnswerError):
    """The reply reached its limit before the answer began."""


def error_within(answer: Any) -> tuple[int, Any] | None:
    """Return the status and the error that a 200 holds, as OpenRouter's may."""
    if not isinstance(answer, dict):
        return None
    choices = answer.get("choices")
    for part in (answer, *(choices[:1] if isinstance(choices, list) else ())):
        if isinstance(part, dict) and (error := part.get("error")):
            code = str(error.get("code")) if isinstance(error, dict) else ""
            return int(code) if re.fullmatch(r"[45]\d\d", code) else 502, {"error": error}
    return None


def ceiling(cause: str, asked: int, least: int) -> int:
    """Return the largest number below `asked` that a refusal names, or else half of `asked`."""
    numbers = map(int, re.findall(r"(?<![\w.-])\d{1,9}(?![\w-])", cause))
    return max((n for n in numbers if least <= n < asked), default=asked // 2)


def classify(
    server: str, status: int, body: Any, headers: Mapping[str, str], limit: int = 0
) -> Exception:
    """Return the exception for an HTTP error. `body` is its JSON or its text.

    `limit` is that on the reply, if the caller can ask again with a lower one.
    """
    cause, whole = _cause(body), canonical(body)
    said = f"{server} answered {status}: {cause}"
    if status == 402 or _NO_CREDIT.search(whole):
        return StopError(said)
    if status == 429 or (status == 413 and _RATE_LIMIT.search(whole)):
        over = _OVER_RATE.search(cause)
        if over and SHORTEST_LIMIT <= (fits := limit + int(over[1]) - int(over[2])) < limit:
            return ReplyLimitError(said, fits, "rate")
        status = 429
    elif "model output limit was reached" in cause:
        return UnfinishedError(said)
    elif limit > SHORTEST_LIMIT and _is_above_longest_reply(cause):
        return ReplyLimitError(said, ceiling(cause, limit, SHORTEST_LIMIT), "model")
    if status != 429 and _OVERFLOW.search(whole):
        if limit > SHORTEST_LIMIT and _WITH_REPLY.search(cause):
            return ReplyLimitError(said, limit // 2, "context")
        return ContextOverflowError(cause)
    if status == 501 or (status < 500 and status not in (408, 409, 425, 429, 498)):
        return RejectedError(said, status, cause)
    wait = retry_after(headers)
    if wait and wait > LONGEST_WAIT:
        return StopError(f"{said} It asks for a wait of {wait / 60:,.0f} minutes")
    gateway_gave_up = status in (504, 524)  # the model behind it may have finished
    return RetryableError(f"{status}: {cause}", free=not gateway_gave_up, status=status, wait=wait)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait. `Retry-After` is a number or a date (RFC 9110, 10.2.3)."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _is_above_longest_reply(cause: str) -> bool:
    is_overflow = _OVERFLOW.search(cause.replace("`context_window`", ""))  # Groq mentions that
    return bool(_REPLY_LIMIT.search(cause) and _CEILING.search(cause) and not is_overflow)


def _cause(body: Any) -> str:
    for key in ("error", "message", "detail"):
        body = body[0] if isinstance(body, list) and len(body) == 1 else body
        if raw := _upstream(body):
            with suppress(ValueError):
                raw = json.loads(raw)
            return _cause(raw)
        body = body.get(key) or body if isinstance(body, dict) else body
    text = canonical(body)[:4000].strip()
    if text.startswith("<"):  # a web page, as from a gateway
        text = re.sub(r"(?s)<style.*?</style>|<[^<>]*>", " ", text)
    printable = "".join(c if c.isprintable() else " " for c in text)
    return " ".join(printable.split())[:400] or "no reason given"


def _upstream(error: Any) -> str:
    """Return the text of the provider behind OpenRouter, whose own says only that there is one."""
    metadata = error.get("metadata") if isinstance(error, dict) else None
    return canonical(metadata.get("raw") or "") if isinstance(metadata, dict) else ""
