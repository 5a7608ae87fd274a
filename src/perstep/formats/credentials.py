"""Keeping credentials out of what is stored, and out of what leaves a log."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from perstep.core.episode import Episode
from perstep.formats import credential_patterns as patterns
from perstep.formats.rewriting import rewritten

MASK = "[credential removed]"

_MOST_FOLLOWED = 100  # so that an episode with a new token at each step is masked in linear time
_DATA_URL = re.compile(r"data:[\w.+-]+/[\w.+-]+;base64,[A-Za-z\d+/=]*")

_given: tuple[str, ...] = ()  # the credentials in this process's settings


def masked(value: Any) -> tuple[Any, int]:
    """Return a JSON value with its credentials masked, and how many different ones it had."""
    masker = Masker()
    return masker(value), len(masker.found)


def masked_episode(episode: Episode) -> tuple[Episode, int]:
    """As `masked`. An episode that had any comes without its token ids, which would spell them."""
    masker = Masker()
    return rewritten(episode, masker), len(masker.found)


def masked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as they may be saved. From now on, no log gets their credentials either."""
    global _given
    masker = _SettingsMasker(known=())
    clean: dict[str, Any] = masker(dict(settings))
    _given = tuple(dict.fromkeys([*_given, *filter(patterns.is_distinctive, masker.found)]))
    return clean


def without_given(episode: Episode) -> Episode:
    """Mask the credentials from the settings, as when an error quotes one, and nothing else."""
    return rewritten(episode, _KnownMasker()) if _given else episode


def scrubbed(value: Any) -> Any:
    """Return another format's `meta` with the value of each key such as `api_key` replaced."""
    if isinstance(value, list):
        return [scrubbed(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "[removed]" if item and patterns.is_secret_name(key) else scrubbed(item)
        for key, item in value.items()
    }


class Masker:
    """Masks JSON values. What it recognises in one place, it masks wherever else it stands."""

    def __init__(self, known: Iterable[str] | None = None) -> None:
        self._known = list(_given if known is None else known)
        self.found: dict[str, None] = {}  # a set in order

    def __call__(self, value: Any) -> Any:
        clean = self._walk(value)
        new = (s for s in self.found if patterns.is_distinctive(s) and s not in self._known)
        if followed := list(islice(new, _MOST_FOLLOWED)):
            self._known += followed
            return self._walk(clean)
        return clean

    def _is_credential(self, name: str, value: str) -> bool:
        return patterns.is_credential(name, value)

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        return patterns.spans(text)

    def _walk(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {
                self._walk(key): self._walk(item, _name_within(name, str(key)))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [
                self._walk(item, before if _is_flag(before) else name)
                for before, item in zip(["", *value], value, strict=False)
            ]
        if not (isinstance(value, str) or type(value) is int):
            return value
        clean = self._text(value) if isinstance(value, str) else value
        if name and clean == value and self._is_credential(name, str(value)):
            self.found[str(value)] = None
            return MASK
        return clean

    def _text(self, text: str) -> str:
        if len(text) < 8 or _DATA_URL.fullmatch(text):
            return text
        spans = list(self._spans(text))
        for secret in (secret for secret in self._known if secret in text):
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]
        parts, end = [], 0
        for start, stop in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= end:
                parts += [text[end:start], MASK]
                self.found[text[start:stop]] = None
            end = max(end, stop)
        return "".join([*parts, text[end:]])


class _SettingsMasker(Masker):
    """Among settings, a password may have spaces, and any `*key` that looks random is one."""

    def _is_credential(self, name: str, value: str) -> bool:
        if patterns.is_certain(name):
            return value not in ("", MASK)
        return patterns.is_credential("token" if name.lower().endswith("key") else name, value)


class _KnownMasker(Masker):
    def _is_credential(self, name: str, value: str) -> bool:
        return False

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        return iter(())


def _name_within(table: str, key: str) -> str:
    """Within a table such as `api_keys`, any value may be a token."""
    return "token" if patterns.is_suspect(table) and not patterns.is_suspect(key) else key


def _is_flag(item: Any) -> bool:
    return isinstance(item, str) and item.startswith("--")
