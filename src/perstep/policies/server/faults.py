"""What a failed request means: try again, fail this call, or stop the run."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from perstep.episode import canonical
from perstep.parts import ContextOverflowError, ModelError
from perstep.policies.spending import StopError

LONGEST_WAIT = 600  # seconds

_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|maximum (model|prompt|allowed( input)?) length"
    r"|(prompt|input) is too long|input token count .*exceeds",
    re.IGNORECASE,
)


class PassingError(Exception):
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


def classify(server: str, status: int, body: Any, headers: Mapping[str, str]) -> Exception:
    """Return the exception for an HTTP error. `body` is its JSON or its text."""
    cause, whole = _cause(body), canonical(body)
    said = f"{server} answered {status}: {cause}"
    if status == 402 or "insufficient_quota" in whole:
        return StopError(said)
    if status != 429 and (status == 413 or _OVERFLOW.search(whole)):
        return ContextOverflowError(cause)
    if status == 501 or (status < 500 and status not in (408, 409, 425, 429)):
        return RejectedError(said, status, cause)
    wait = retry_after(headers)
    if wait and wait > LONGEST_WAIT:
        return StopError(f"{said} It asks for a wait of {wait / 60:,.0f} minutes")
    gateway_gave_up = status in (504, 524)  # the model behind it may have finished
    return PassingError(f"{status}: {cause}", free=not gateway_gave_up, status=status, wait=wait)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait. `Retry-After` is a number or a date (RFC 9110, 10.2.3)."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _cause(body: Any) -> str:
    for key in ("error", "message", "detail"):
        body = body[0] if isinstance(body, list) and len(body) == 1 else body
        body = body.get(key) or body if isinstance(body, dict) else body
    text = canonical(body)[:4000].strip()
    if text.startswith("<"):  # a web page, as from a gateway
        text = re.sub(r"(?s)<style.*?</style>|<[^<>]*>", " ", text)
    printable = "".join(c if c.isprintable() else " " for c in text)
    return " ".join(printable.split())[:400] or "no reason given"
