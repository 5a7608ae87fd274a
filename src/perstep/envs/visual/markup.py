"""Cutting SVG or HTML after each element, so that every prefix can be rendered."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

VOID = frozenset("area base br col embed hr img input link meta source track wbr".split())
MOST_DEPTH = 64

_TAG = re.compile(
    r"""<!--.*?(?:-->|\Z)|<(/?)([A-Za-z][\w:.-]*+)(?:[^<>"']|"[^"<]*+"|'[^'<]*+')*+>""", re.DOTALL
)


class Prefix(NamedTuple):
    """The code up to the end of an element, with the tags closed that are open there."""

    end: int
    code: str


def extent(reply: str, start: int = 0) -> tuple[int, int]:
    """Return where the first tag from `start` on begins, and where the last one ends."""
    tags = [tag.span() for tag in _TAG.finditer(reply, start) if tag[2]]
    return (tags[0][0], tags[-1][1]) if tags else (start, start)


def prefixes(code: str, void: Collection[str] = ()) -> Iterator[Prefix]:
    """Yield a prefix for each element that adds anything, until nesting passes `MOST_DEPTH`."""
    opened: list[str] = []
    done = None  # where the latest prefix ended
    for tag in (tag for tag in _TAG.finditer(code) if tag[2]):
        is_closing, name = tag[1], tag[2]
        if is_closing and name in opened:
            del opened[len(opened) - 1 - opened[::-1].index(name) :]
        elif not (is_closing or tag[0].endswith("/>") or name.lower() in void):
            opened.append(name)
            if len(opened) > MOST_DEPTH:
                return
            continue
        if not is_closing or done is None or code[done : tag.start()].strip():
            yield Prefix(tag.end(), code[: tag.end()] + "".join(f"</{n}>" for n in opened[::-1]))
        done = tag.end()
