"""Fitting blocks of text into a number of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeAlias

from perstep.judges.llm.render import Block

Count: TypeAlias = Callable[[str], int]


def joined(blocks: Iterable[Block]) -> str:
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
    note = f"\n[{len(text) - 2 * half} characters not shown]\n"
    return min(text, text[:half] + note + text[len(text) - half :], key=len)


def _parts(block: Block, room: int, count: Count) -> list[Block]:
    def halves(text: str) -> Iterator[str]:
        if len(text) < 2 or count(str(block._replace(text=text, part=999))) <= room:
            yield text
        else:
            yield from halves(text[: len(text) // 2])
            yield from halves(text[len(text) // 2 :])

    texts = list(halves(block.text))
    if len(texts) == 1:
        return [block]
    return [block._replace(text=text, part=number) for number, text in enumerate(texts, 1)]
