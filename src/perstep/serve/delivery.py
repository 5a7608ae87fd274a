"""Sending replies that are made here: at once, or as they are written."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, TypeAlias

from fastapi import Response
from fastapi.responses import StreamingResponse

from perstep.serve.ask import Ask, Reply, Writer, event
from perstep.serve.endpoint import as_json, refusal

Show: TypeAlias = Callable[[int, str], None]
"""Takes a choice's number, and as much of its text as is certain so far."""

_Shown: TypeAlias = tuple[int, str] | None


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
    events = _events(writer, work, first, shown)
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


async def _events(
    writer: Writer, work: asyncio.Task[list[Reply]], latest: _Shown, shown: asyncio.Queue[_Shown]
) -> AsyncIterator[str]:
    sent: dict[int, str] = {}

    def more(choice: int, text: str) -> str:
        before = sent.get(choice, "")
        if not text.startswith(before):  # the text beside a tool call has lost its margins
            before = before.lstrip()
        if len(text) <= len(before):
            return ""
        sent[choice] = text
        return "".join(writer.piece(choice, text[len(before) :]))

    try:
        while latest:
            yield more(*latest)
            latest = await shown.get()
        replies = work.result()
        rest = [more(choice, reply.message["content"]) for choice, reply in enumerate(replies)]
        yield "".join([*rest, *writer.end(replies)])
    except Exception as error:
        yield event({"error": refusal(error).error})
    finally:
        work.cancel()
