"""The dialect of `/v1/chat/completions`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from perstep.core.episode import Message
from perstep.core.steps import REASONING
from perstep.formats.conversation.messages import chat
from perstep.formats.records import Object
from perstep.formats.values import mapping
from perstep.serve.ask import DONE, Ask, Reply, event

PATH = "chat/completions"
ID = "chatcmpl-"


def messages(body: Object) -> list[Message]:
    return [one.whole() for one in chat(body.get("messages"))]


def options(body: Object) -> Object:
    return body


def said(answer: Object) -> list[tuple[Message, str | None]]:
    return [
        (chat([choice["message"] | {"role": "assistant"}])[0].message, choice.get("finish_reason"))
        for choice in answer["choices"]
    ]


def is_last(event: Object) -> bool:
    return event == DONE


def gathered(events: Sequence[Object]) -> Object | None:
    answer: Object = {}
    deltas: dict[int, list[Object]] = defaultdict(list)
    reasons = {}
    for chunk in events:
        answer |= {key: chunk[key] for key in ("id", "usage") if chunk.get(key)}
        for choice in chunk.get("choices") or ():
            deltas[index := choice.get("index", 0)].append(choice.get("delta") or {})
            if choice.get("finish_reason"):
                reasons[index] = choice["finish_reason"]
    has_ended = DONE in events and not any(chunk.get("error") for chunk in events)
    if not deltas or not (has_ended or reasons.keys() == deltas.keys()):
        return None
    choices = [
        {"message": _joined(deltas[i]), "finish_reason": reasons.get(i)} for i in sorted(deltas)
    ]
    return answer | {"choices": choices}


def _joined(deltas: Sequence[Object]) -> Message:
    texts: dict[str, str] = defaultdict(str)
    calls: dict[int, Object] = defaultdict(lambda: {"name": "", "arguments": ""})
    for delta in deltas:
        for key in ("content", "reasoning_content", "reasoning", "refusal"):
            texts[key] += delta.get(key) or ""
        for piece in delta.get("tool_calls") or ():
            call, function = calls[piece.get("index", len(calls))], piece.get("function") or {}
            call["id"] = piece.get("id") or call.get("id")
            call["name"] = function.get("name") or call["name"]
            call["arguments"] += function.get("arguments") or ""
    return {key: text for key, text in texts.items() if text} | {"tool_calls": [*calls.values()]}


@dataclass
class _Writer:
    ask: Ask
    model: str
    begun: set[int] = field(default_factory=set)

    def whole(self, replies: Sequence[Reply]) -> Object:
        choices = [
            {"index": index, "message": _public(reply), "finish_reason": _reason(reply)}
            | _logprobs(reply.logprobs)
            for index, reply in enumerate(replies)
        ]
        return self._head("chat.completion") | {"choices": choices, "usage": _usage(replies)}

    def thought(self, choice: int, text: str) -> Iterator[str]:
        yield self._chunk(choice, {REASONING: text})

    def piece(self, choice: int, text: str, logprobs: Sequence[Object] = ()) -> Iterator[str]:
        yield self._chunk(choice, {"content": text}, logprobs=logprobs)

    def end(self, replies: Sequence[Reply]) -> Iterator[str]:
        for choice, reply in enumerate(replies):
            for index, call in enumerate(reply.message.get("tool_calls", ())):
                yield self._chunk(choice, {"tool_calls": [{"index": index} | call]})
            yield self._chunk(choice, {}, _reason(reply))
        if mapping(self.ask.body.get("stream_options"), "stream_options").get("include_usage"):
            yield event(self._head() | {"choices": [], "usage": _usage(replies)})
        yield "data: [DONE]\n\n"

    def _chunk(
        self, choice: int, delta: Object, reason: str | None = None, logprobs: Sequence[Object] = ()
    ) -> str:
        role = {} if choice in self.begun else {"role": "assistant"}
        self.begun.add(choice)
        part = {"index": choice, "delta": role | delta, "finish_reason": reason}
        return event(self._head() | {"choices": [part | _logprobs(logprobs or None)]})

    def _head(self, kind: str = "chat.completion.chunk") -> Object:
        return {"id": self.ask.id, "object": kind, "created": self.ask.created, "model": self.model}


writer = _Writer


def _public(reply: Reply) -> Message:
    is_calls_alone = reply.message.get("tool_calls") and not reply.message["content"]
    return reply.message | {"content": None} if is_calls_alone else reply.message


def _logprobs(entries: Sequence[Object] | None) -> Object:
    return {} if entries is None else {"logprobs": {"content": list(entries), "refusal": None}}


def _reason(reply: Reply) -> str:
    return "length" if reply.cut else "tool_calls" if reply.message.get("tool_calls") else "stop"


def _usage(replies: Sequence[Reply]) -> Object:
    read, written = replies[0].usage[0], sum(reply.usage[1] for reply in replies)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
