"""Sorting any number of short texts into a few named groups."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from perstep.core.errors import log
from perstep.core.prompts import prompt_text
from perstep.judges.llm.answers import Number, Prose
from perstep.judges.llm.client import JudgeClient
from perstep.judges.llm.render import Block
from perstep.judges.llm.windows import abridged, joined

TOKENS_AN_ITEM = 32


class _Placed(BaseModel):
    item: Number
    group: Prose


async def group_names(client: JudgeClient, texts: Sequence[str]) -> list[str | None]:
    """Return the name of each text's group, or None where the model gave it none."""
    names: list[str | None] = [None] * len(texts)
    if len(texts) < 2:
        return names
    room = client.room(prompt_text("grouping.question"))
    for numbers, items in batches(client, texts, room - room // 4):
        so_far = Block("groups", "\n".join(dict.fromkeys(filter(None, names))))
        shown = joined(abridged([so_far], room // 4, client.chat.count))
        prompt = f"{shown}{items}\n{prompt_text('grouping.question')}"
        for placed in await client.answers(prompt, _Placed):
            if placed.item in numbers:
                names[placed.item - 1] = placed.group.lower() or None
    if left := names.count(None):
        log.warning("%s: %d causes were not grouped, and keep their own names.", client.name, left)
    return names


def batches(client: JudgeClient, texts: Sequence[str], room: int) -> Iterator[tuple[range, str]]:
    """Yield the texts as items numbered from 1, as many at a time as fit and can be answered."""
    count, most = client.chat.count, max(1, client.reply_tokens // TOKENS_AN_ITEM)
    batch, first = "", 1
    for number, text in enumerate(texts, 1):
        item = f"{number}. {joined(abridged([Block('item', text)], room // 2, count))}"
        if batch and (number - first >= most or count(batch + item) > room):
            yield range(first, number), batch
            batch, first = "", number
        batch += item
    if batch:
        yield range(first, len(texts) + 1), batch
