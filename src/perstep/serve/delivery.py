"""Sending replies that are made here: at once, or as they are written."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, TypeAlias

from fastapi import Response
from fastapi.responses import StreamingResponse

from perstep.core.episode import Message
from perstep.core.steps import REASONING, reasoning_of
from perstep.models.reply_format import LOGPROBS
from perstep.serve.ask import Ask, Reply, Writer
from perstep.serve.endpoint import as_json, error_event

Show: TypeAlias = Callable[[int, Message], None]
"""Takes a choice's number, and as much of its reasoning and its words as is certain so far."""

_Shown: TypeAlias = tuple[int, Message] | None


async def deliver(
    ask: Ask,
    model: str,
    ignored: Sequence[str],
    make: Callable[[Show], Coroutine[Any, Any, list[Reply]]],
) -> Response:
    """Send the replies of `make`. A stream opens at its first text, so errors have a status."""
    writer = ask.dialect.writer(ask, model)
    headers = {"x-perstep-ignored": ", ".join(ignored)} if ignored else {}
    if not ask.streams:
        return as_json(writer.whole(await make(lambda *_: None)), headers=headers)
    shown = asyncio.Queue[_Shown]()
    work = asyncio.create_task(make(lambda *text: shown.put_nowait(text)))
    work.add_done_callback(lambda _: shown.put_nowait(None))
    try:
        if (first := await shown.get()) is None:
            work.result()
    except asyncio.CancelledError:
        work.cancel()
        raise
    events = _events(ask, writer, work, first, shown)
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


async def _events(
    ask: Ask,
    writer: Writer,
    work: asyncio.Task[list[Reply]],
    latest: _Shown,
    shown: asyncio.Queue[_Shown],
) -> AsyncIterator[str]:
    sent = {(0, "content"): ask.start}
    entries_sent = Counter[int]()

    def unsent(choice: int, field: str, text: str) -> str:
        before = sent.get((choice, field), "")
        if not text.startswith(before):  # the text beside a tool call has lost its margins
            before = before.lstrip()
        if len(text) > len(before):
            sent[choice, field] = text
        return text[len(before) :]

    def more(choice: int, so_far: Message) -> str:
        events: list[str] = []
        if thought := unsent(choice, REASONING, reasoning_of(so_far)):
            events += writer.thought(choice, thought)
        entries = (so_far.get(LOGPROBS) or [])[entries_sent[choice] :]
        entries_sent[choice] += len(entries)
        if (words := unsent(choice, "content", so_far["content"])) or entries:
            events += writer.piece(choice, words, entries)
        return "".join(events)

    try:
        while latest:
            yield more(*latest)
            latest = await shown.get()
        replies = work.result()
        rest = [more(n, one.message | {LOGPROBS: one.logprobs}) for n, one in enumerate(replies)]
        yield "".join([*rest, *writer.end(replies)])
    except Exception as error:
        yield error_event(ask.dialect, error)
    finally:
        work.cancel()
