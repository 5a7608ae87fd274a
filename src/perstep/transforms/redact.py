"""Replacing private text, wherever in an episode it is."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.formats.credential_patterns import FORMATS
from perstep.formats.rewriting import rewritten

PATTERNS = {
    "email": r"(?<![\w.%+-])[\w.%+-]+@[\w-]+(?:\.[\w-]+)+",
    "phone": r"(?<![\w+-])(?:\+\d{1,3}[ .-]?\(?\d(?:[ .()-]{0,2}\d){6,11}"
    r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4})(?!\w)",
    "card": r"(?<![\w.])[2-6]\d{3}(?:[ -]?\d){9,15}(?!\w)",
    "ip": r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)",
    "key": FORMATS,
}

_PLACEHOLDER = re.compile(rf"\[(?:{'|'.join(PATTERNS)}|redacted)-\d+\]")
_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
_FREE = {"meta", "reference", "env", "parameters", "arguments"}
_FIXED = {"status", "kind", "target", "source", "role", "type"}


class Redactor:
    """Replaces each match by a placeholder such as `[email-3]`, the same one for the same text.

    So values that were equal stay equal, and those that differed still differ.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = {name: _compiled(name) for given in patterns for name in _names(given)}
        self._placeholders: dict[str, str] = {}
        self._issued: Counter[str] = Counter()
        self.matches = Counter(dict.fromkeys(self._patterns, 0))

    def __call__(self, episode: Episode) -> Episode:
        """Return a copy. If anything matched, it has no token ids, since they spell the text."""
        return rewritten(episode, lambda record: self._walk(record, free=False))

    def _walk(self, value: Any, free: bool) -> Any:
        """Redact a record. In `free` data, which has no fixed shape, keys and numbers too."""
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, list):
            return [self._walk(item, free) for item in value]
        if isinstance(value, dict):
            return {
                self._text(str(key)) if free else key: self._entry(key, item, free)
                for key, item in value.items()
            }
        if free and type(value) in (int, float) and (text := self._text(str(value))) != str(value):
            return text
        return value

    def _entry(self, key: Any, value: Any, free: bool) -> Any:
        if key in _FIXED and not free and isinstance(value, str):
            return value
        clean = self._walk(value, free or key in _FREE)
        if key == "arguments" and _parsed(value) is not None and _parsed(clean) is None:
            return json.dumps({"redacted": clean}, ensure_ascii=False)
        return clean

    def _string(self, text: str) -> str:
        """Redact text. JSON is redacted value by value first, since escapes can hide a match."""
        if _IMAGE.fullmatch(text):  # a match in its bytes is chance, and would break the image
            return text
        if (data := _parsed(text)) is not None:
            before = self.matches.total()
            clean = self._walk(data, free=True)
            if self.matches.total() > before:
                text = json.dumps(clean, ensure_ascii=False)
        return self._text(text)

    def _text(self, text: str) -> str:
        """Replace all the patterns' matches at once, so that overlapping ones leave no remnant."""
        spans = [
            (match.start(), -match.end(), name)
            for name, pattern in self._patterns.items()
            for match in pattern.finditer(text)
            if match[0]
        ]
        if not spans:
            return text
        done = {i for match in _PLACEHOLDER.finditer(text) for i in range(*match.span())}
        parts, end = [], 0
        for start, stop, name in ((start, -stop, name) for start, stop, name in sorted(spans)):
            if stop > end and not done.issuperset(range(start, stop)):
                parts += [text[end:start], self._placeholder(text[start:stop], name)]
                end = stop
        return "".join([*parts, text[end:]])

    def _placeholder(self, secret: str, name: str) -> str:
        self.matches[name] += 1
        if secret not in self._placeholders:
            kind = name if name in PATTERNS else "redacted"
            self._issued[kind] += 1
            self._placeholders[secret] = f"[{kind}-{self._issued[kind]}]"
        return self._placeholders[secret]


def _names(given: str) -> list[str]:
    """Split "email,phone", which is no regular expression that anyone means."""
    names = [name.strip() for name in given.split(",")]
    return names if any(name in PATTERNS for name in names) else [given]


def _compiled(name: str) -> re.Pattern[str]:
    try:
        return re.compile(PATTERNS.get(name, name))
    except re.error as error:
        raise InputError(
            f"setting redact: {name!r} is not one of {', '.join(PATTERNS)}, "
            f"nor a regular expression: {error}"
        ) from error


def _parsed(text: Any) -> Any:
    """Return the object or array that a string holds as JSON, if it does."""
    try:
        is_json = isinstance(text, str) and text.lstrip().startswith(("{", "["))
        return from_json(text) if is_json else None
    except ValueError:
        return None
