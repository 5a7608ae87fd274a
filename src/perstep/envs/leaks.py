"""Keeping a secret, such as the answer or a user's goal, out of what the policy is shown."""

import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TypeAlias

MASK = "[hidden]"
RUN = 8  # so many words in a row are a quotation

_Span: TypeAlias = tuple[int, int]

_WORD = re.compile(r"\w+")
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_NUMBERS = (
    re.compile(rf"\\[dt]?frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}"),
    re.compile(rf"(?<!\d)({_DECIMAL}) ?/ ?({_DECIMAL})"),
    re.compile(rf"(?<!\d)({_DECIMAL})()"),
)


def masked(text: str, secrets: Iterable[str], known: str = "") -> str:
    """Return the text with every mention of a secret hidden.

    A number is found by its size, however it is written, and a short secret as a phrase. Of a long
    one, every run of `RUN` words is found that the `known` text does not have already.
    """
    pieces, end = [], 0
    for start, stop in sorted(span for secret in secrets for span in _spans(text, secret, known)):
        if start >= end:
            pieces += [text[end:start], MASK]
        end = max(end, stop)
    return "".join(pieces) + text[end:]


def mentions(text: str, secret: str) -> bool:
    return next(_spans(text, secret, ""), None) is not None


def is_short(secret: str) -> bool:
    return len(_WORD.findall(secret)) < RUN


def number(text: str) -> Fraction | None:
    """Return the value of a text that is one number, such as `-1,000.5`, `$3` or `1/2`."""
    bare = text.strip().strip("$%\\ ").rstrip(".")
    size = next((_value(m) for p in _NUMBERS if (m := p.fullmatch(bare.removeprefix("-")))), None)
    return -size if size and bare.startswith("-") else size


def _spans(text: str, secret: str, known: str) -> Iterator[_Span]:
    if not is_short(secret):
        runs = {run for run, _ in _runs(secret)} - {run for run, _ in _runs(known)}
        yield from (span for run, span in _runs(text) if run in runs)
    elif (value := number(secret)) is not None:
        found = (match for pattern in _NUMBERS for match in pattern.finditer(text))
        yield from (match.span() for match in found if _value(match) == abs(value))
    elif phrase := secret.strip().strip("$").rstrip(".!?"):
        yield from (match.span() for match in _phrase(phrase).finditer(text))


def _runs(text: str) -> Iterator[tuple[tuple[str, ...], _Span]]:
    words = list(_WORD.finditer(text))
    for at in range(len(words) - RUN + 1):
        run = words[at : at + RUN]
        yield tuple(word[0].casefold() for word in run), (run[0].start(), run[-1].end())


def _phrase(phrase: str) -> re.Pattern[str]:
    """Match it whatever the spacing and case. One letter keeps its case: "A" is not "a"."""
    pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", phrase)))
    before, after = (r"\b" if c.isascii() and c.isalnum() else "" for c in (phrase[0], phrase[-1]))
    return re.compile(before + pattern + after, re.IGNORECASE if len(phrase) > 1 else 0)


def _value(match: re.Match[str]) -> Fraction | None:
    try:
        above, below = (Fraction(part.replace(",", "") or 1) for part in match.groups())
        return above / below
    except (ValueError, ZeroDivisionError):  # thousands of digits, or x/0
        return None
