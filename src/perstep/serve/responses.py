"""The dialect of `/v1/responses`: text and function calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from perstep.core.episode import Message
from perstep.core.steps import reasoning_of
from perstep.formats.conversation.messages import say
from perstep.formats.conversation.responses import items
from perstep.formats.records import Object
from perstep.serve.ask import Ask, Reply, event

PATH = "responses"
ID = "resp_"


def messages(body: Object) -> list[Message]:
    opening = [say("system", body["instructions"])] if body.get("instructions") else []
    given = body.get("input")
    rest = [say("user", given)] if isinstance(given, str) else items(given, "input")
    return [one.whole() for one in opening + rest]


def options(body: Object) -> Object:
    body = dict(body)
    if isinstance(text := body.get("text"), dict):
        body |= {"text": None, "response_format": text.get("format")}
        body["verbosity"] = text.get("verbosity")
    if isinstance(wanted := body.get("include"), list) and "message.output_text.logprobs" in wanted:
        body["logprobs"] = True
    return body


def said(answer: Object) -> list[tuple[Message, str | None]]:
    """The results of tools that the server ran itself are left out."""
    made = [item for item in answer["output"] if not item["type"].endswith("_output")]
    turn = next((one for one in items(made, "output") if one.acts), say("assistant", ""))
    return [(turn.message, "length" if answer.get("status") == "incomplete" else None)]


def is_last(event: Object) -> bool:
    return event.get("type") in ("response.completed", "response.incomplete")


def gathered(events: Sequence[Object]) -> Object | None:
    return next((one["response"] for one in events if is_last(one)), None)


@dataclass
class _Writer:
    ask: Ask
    model: str
    sent: int = 0
    text: str | None = None
    reasoning: str = ""

    def whole(self, replies: Sequence[Reply]) -> Object:
        [reply] = replies
        message, (read, written), cut = reply.message, reply.usage, reply.cut
        calls = message.get("tool_calls", ())
        words = self._message(message["content"], reply.logprobs)
        text = [words] if message["content"] or not calls else []
        return self._head("incomplete" if cut else "completed") | {
            "output": [*self._reasoning(reasoning_of(message)), *text, *map(_call, calls)],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def thought(self, choice: int, text: str) -> Iterator[str]:
        if self.text is not None:  # a thought after the words have begun is in the last event
            return
        yield from self._begin()
        [item] = self._reasoning(text)
        if not self.reasoning:
            yield self._event("output_item.added", output_index=0, item=item | {"content": []})
        self.reasoning += text
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        yield self._event("reasoning_text.delta", **place, delta=text)

    def piece(self, choice: int, text: str, logprobs: Sequence[Object] = ()) -> Iterator[str]:
        yield from self._begin()
        if self.text is None:
            blank = self._message("") | {"status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=self._text_index, item=blank)
            yield self._of_text("content_part.added", part=_part(""))
        self.text = (self.text or "") + text
        yield self._of_text("output_text.delta", delta=text, logprobs=list(logprobs))

    def end(self, replies: Sequence[Reply]) -> Iterator[str]:
        yield from self._begin()
        answer = self.whole(replies)
        for index, item in enumerate(answer["output"]):
            if item["type"] == "message":
                yield from self.piece(0, "") if self.text is None else ()
                [part] = item["content"]
                logprobs = part.get("logprobs", [])
                yield self._of_text("output_text.done", text=part["text"], logprobs=logprobs)
                yield self._of_text("content_part.done", part=part)
            elif item["type"] == "function_call":
                blank = item | {"status": "in_progress", "arguments": ""}
                yield self._event("output_item.added", output_index=index, item=blank)
                place, whole = {"output_index": index, "item_id": item["id"]}, item["arguments"]
                yield self._event("function_call_arguments.delta", **place, delta=whole)
                yield self._event("function_call_arguments.done", **place, arguments=whole)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(answer["status"], response=answer)

    @property
    def _text_index(self) -> int:
        return 1 if self.reasoning else 0

    def _reasoning(self, text: str) -> list[Object]:
        item = {"id": self.ask.id.replace(ID, "rs_"), "type": "reasoning", "summary": []}
        return [item | {"content": [{"type": "reasoning_text", "text": text}]}] if text else []

    def _begin(self) -> Iterator[str]:
        for kind in () if self.sent else ("created", "in_progress"):
            yield self._event(kind, response=self._head("in_progress"))

    def _of_text(self, kind: str, **keys: Any) -> str:
        place = {"item_id": self._message("")["id"], "output_index": self._text_index}
        return self._event(kind, **place, content_index=0, **keys)

    def _event(self, kind: str, **keys: Any) -> str:
        self.sent += 1
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": self.sent - 1} | keys, name)

    def _head(self, status: str) -> Object:
        body = self.ask.body
        return {
            "id": self.ask.id,
            "object": "response",
            "created_at": self.ask.created,
            "model": self.model,
            "status": status,
            "output": [],
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        }

    def _message(self, text: str, logprobs: Sequence[Object] | None = None) -> Object:
        item = {"id": self.ask.id.replace(ID, "msg_"), "type": "message", "role": "assistant"}
        part = _part(text) if logprobs is None else _part(text) | {"logprobs": list(logprobs)}
        return item | {"status": "completed", "content": [part]}


writer = _Writer


def _part(text: str) -> Object:
    return {"type": "output_text", "text": text, "annotations": []}


def _call(call: Object) -> Object:
    item = {"id": f"fc_{call['id']}", "type": "function_call", "call_id": call["id"]}
    return {**item, **call["function"], "status": "completed"}
