"""Answers kept on disk, a file each, under a hash of the question. The question is not kept."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from perstep.core.episode import canonical
from perstep.core.errors import log
from perstep.core.files import cache_folder
from perstep.models.server.client import Server
from perstep.models.usage import count_cached, is_dry_run

T = TypeVar("T")

VERSION = 2  # raise it when what counts as an answer changes

_asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


async def remembered(
    server: Server, question: Any, kind: TypeAdapter[T], ask: Callable[[], Awaitable[T]]
) -> T:
    """Return the stored answer, or ask and store it. Equal questions in flight are asked once."""
    weights = [server.card.extra(key) for key in ("root", "meta")]  # as open servers tell of them
    if server.card.owned_by == "library":  # Ollama's date is that of the weights
        weights.append(server.card.extra("created"))
    whole = canonical([VERSION, server.url, server.model, weights, question])
    key = hashlib.sha256(whole.encode(errors="backslashreplace")).hexdigest()
    async with _asking.setdefault(key, asyncio.Lock()):
        with suppress(OSError, ValueError):  # absent or damaged
            answer = kind.validate_json(_path(key).read_bytes())
            count_cached(server.model)
            return answer
        answer = await ask()
        if not is_dry_run():
            _store(key, answer)
        return answer


def _path(key: str) -> Path:
    return cache_folder("replies") / key[:2] / f"{key[2:]}.json"


def _store(key: str, answer: Any) -> None:
    """Write under a name of its own and rename, since other processes share the folder."""
    try:
        path = _path(key)
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}")
        draft.write_text(json.dumps(answer))
        draft.replace(path)
    except OSError as error:
        _warn(error.strerror)


@cache
def _warn(cause: str | None) -> None:
    log.warning("Answers are not cached, since the cache cannot be written: %s", cause)
