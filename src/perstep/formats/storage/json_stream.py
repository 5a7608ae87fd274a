"""JSON that is not one value a line: pretty-printed, concatenated, or in arrays of any length."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from perstep.core import files
from perstep.core.errors import log

CHUNK = 2**20
_PIECE = 2**12

_FILLED = re.compile(r"[^ \t\r\n\0\x1a\ufeff]")


class _Torn(ValueError):
    """The file ends inside a value."""


def json_values(file: IO[bytes], path: Path) -> Iterator[tuple[str, int, Any]]:
    """Yield the place, array number and value of each top-level value, or of an array's items.

    After a syntax error there is no telling where the next record begins, so that ends the file.
    """
    text, count = _Text(file), 0
    try:
        for line, array, item, value in _values(text):
            count += 1
            yield f"line {line}" + f", item {item}" * bool(item), array, value
    except ValueError as error:
        if isinstance(error, _Torn) and count:
            log.warning(f"{path}, line {text.line}: the last line is cut short; skipped its record")
        else:
            yield f"line {text.line}", 0, ValueError(f"{error}; nothing after it can be read")


def _values(text: "_Text") -> Iterator[tuple[int, int, int, Any]]:
    """Items are numbered only where the line alone does not tell them apart."""
    array = 0
    while text.peek():
        before, item = text.line, 0
        if not text.take("["):
            yield text.line, 0, 0, text.value()
            continue
        array += 1
        while not text.take("]"):
            if item and text.peek() and not text.take(","):
                raise ValueError("not valid JSON: expected ',' or ']'")
            if text.peek() != "]":
                item, line = item + 1, text.line
                yield line, array, item * (line == before), text.value()
                before = line


class _Text:
    """A window on a file's text, which grows to hold one value."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._window, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """Move past blank space, and return the next character, if there is one."""
        while not (found := _FILLED.search(self._window, self._at)):
            self._move(len(self._window))
            if not self._grow():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> Any:
        """Return the next value, or a `ValueError` if it is whole but cannot be used."""
        start, end = self._span()
        raw = self._window[start:end].encode(errors="surrogateescape")
        self._move(end)
        if len(raw) > files.MAX_LINE_BYTES:
            return ValueError(f"longer than {files.MAX_LINE_BYTES:,} bytes")
        try:
            return files.parse_json(raw)
        except ValueError as error:
            return ValueError(f"not valid JSON: {re.sub(r' at line .*', '', str(error))}")

    def _span(self) -> tuple[int, int]:
        while True:
            try:
                return self._at, json.JSONDecoder().raw_decode(self._window, self._at)[1]
            except RecursionError:
                raise ValueError("not valid JSON: recursion limit exceeded") from None
            except json.JSONDecodeError as error:
                # A cut in a literal, a number or an escape is reported a few characters early.
                tail = self._window[error.pos : error.pos + 13]
                near_end = len(tail) < 13 and not re.search(r"[\]}]", tail)
                if not near_end and not error.msg.startswith("Unterminated"):
                    self._move(error.pos)
                    cause = error.msg.removesuffix(" at").lower()
                    raise ValueError(f"not valid JSON: {cause} at {tail!r}") from None
                if len(self._window) - self._at > files.MAX_LINE_BYTES:
                    raise ValueError(f"longer than {files.MAX_LINE_BYTES:,} bytes") from None
                if not self._grow():
                    raise _Torn("not valid JSON: the file ends inside this record") from None

    def _move(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _grow(self) -> bool:
        """Double what is unread, so that a long value is scanned in linear time."""
        unread = self._window[self._at :]
        chunk, wanted = bytearray(), max(CHUNK, len(unread))
        with suppress(EOFError):  # a gzip file that was cut short
            while len(chunk) < wanted and (piece := self._file.read(min(CHUNK, _PIECE))):
                chunk += piece
        self._window, self._at = unread + self._decoder.decode(chunk), 0
        return bool(chunk)
