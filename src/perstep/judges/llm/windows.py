"""Fitting blocks of text into a number of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeAlias

from perstep.formats.credential_patterns import spans
from perstep.judges.llm.render import Block

Count: TypeAlias = Callable[[str], int]

_LONGEST_CREDENTIAL = 4096
_NAME_ROOM = 64  # for the name before a credential, by which it may be known


def joined(blocks: Iterable[Block]) -> str:
    """Return the blocks as one text."""
    return "".join(map(str, blocks))


def windows(blocks: Iterable[Block], room: int, count: Count) -> list[list[Block]]:
    """Deal the blocks, in order, into windows of at most `room` tokens.

    No text is lost. A step stays in one window if it fits in one, and else is cut into parts.
    """
    dealt: list[list[Block]] = []
    used = 0
    for _, step in groupby(blocks, lambda block: block.step):
        pieces = [(p, count(str(p))) for block in step for p in _parts(block, room, count)]
        if not dealt or used + sum(size for _, size in pieces) > room:
            dealt.append([])
            used = 0
        for piece, size in pieces:
            if dealt[-1] and used + size > room:
                dealt.append([])
                used = 0
            dealt[-1].append(piece)
            used += size
    return dealt


def abridged(blocks: Sequence[Block], room: int, count: Count) -> list[Block]:
    """Take the middle out of the longest blocks, with a note in its place, until they all fit."""
    shown, limit = list(blocks), max((len(block.text) for block in blocks), default=0)
    while (size := count(joined(shown))) > room and limit:
        limit = int(limit * min(0.9, max(0.5, room / size)))
        shown = [block._replace(text=_ends(block.text, limit)) for block in blocks]
    if size > room and len(blocks) > 1:  # the tags alone are too many
        merged = "\n".join(f"{block.by or block.tag}: {block.text}" for block in blocks)
        return abridged([Block("task", merged)], room, count)
    return shown


def _ends(text: str, limit: int) -> str:
    half = limit // 2
    stop, start = _credential_at(text, half)[0], _credential_at(text, len(text) - half)[1]
    note = f"\n[{start - stop} characters not shown]\n"
    return min(text, text[:stop] + note + text[start:], key=len)


def _credential_at(text: str, cut: int) -> tuple[int, int]:
    """Return the span that a cut must not fall within, since half a key would go unmasked."""
    offset = max(cut - _LONGEST_CREDENTIAL, 0)
    for start, stop in spans(text[offset : cut + _LONGEST_CREDENTIAL]):
        if start - _NAME_ROOM < cut - offset < stop:
            return max(offset + start - _NAME_ROOM, 0), offset + stop
    return cut, cut


def _parts(block: Block, room: int, count: Count) -> list[Block]:
    def halves(text: str) -> Iterator[str]:
        if len(text) < 2 or count(str(block._replace(text=text, part=999))) <= room:
            yield text
        else:
            sides = _credential_at(text, middle := len(text) // 2)
            cut = next((side for side in sides if 0 < side < len(text)), middle)
            yield from halves(text[:cut])
            yield from halves(text[cut:])

    texts = list(halves(block.text))
    if len(texts) == 1:
        return [block]
    return [block._replace(text=text, part=number) for number, text in enumerate(texts, 1)]
