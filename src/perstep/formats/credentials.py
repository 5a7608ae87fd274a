"""Keeping a log's credentials out of the episodes that are read from it."""

import re
from functools import lru_cache
from typing import Any

_SECRET = re.compile(
    r"(api|access|secret|private|subscription)[-_]?keys?$|secret$|password$|authorization$|cookie$"
    r"|(access|api|auth|bearer|github|hf|refresh|session)[-_]?token$|credentials?$",
    re.IGNORECASE,
)


def scrubbed(value: Any) -> Any:
    """Return `meta` with the value of each key such as `api_key` replaced."""
    if isinstance(value, list):
        return [scrubbed(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: "[removed]" if v and _is_secret(k) else scrubbed(v) for k, v in value.items()}


@lru_cache(4096)
def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))
