"""The dialect of Anthropic's `/v1/messages`: text, thinking and tool use."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from perstep.core.episode import Message, valid_text
from perstep.core.steps import calls, reasoning_of
from perstep.formats.conversation import blocks
from perstep.formats.conversation.messages import chat
from perstep.formats.records import Object
from perstep.formats.values import listed, mapping, nested, rest
from perstep.serve.ask import Ask, Reply, RequestError, event

PATH = "messages"
ID = "msg_"
VERSION = {"anthropic-version": "2023-06-01"}
HELD_BY_ANTHROPIC = ("container", "mcp_servers", "compaction")
"""Options under which Anthropic's servers add to a conversation, or keep part of it."""

_TRANSLATED = "system stop_sequences tool_choice thinking output_config output_format".split()
_OF_NO_EFFECT = "cache_control diagnostics inference_geo speed thread".split()
_NO_THREAD = "thread_not_found"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ENDINGS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}
_DELTAS = {  # the key of its block that each adds to
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
}


def messages(body: Object) -> list[Message]:
    """A last message of the assistant's is a prefill, which `split_prefill` takes off.

    A client whose thread is not found sends its whole conversation, which the record needs.
    """
    if mapping(body.get("thread"), "thread").get("type") == "continue":
        raise RequestError("perstep keeps no threads: send the whole conversation", 404, _NO_THREAD)
    system = chat([{"role": "system", "content": body["system"]}]) if body.get("system") else []
    given = chat(_turns(listed(body.get("messages"), "messages")))
    return [one.whole() for one in system + given] if given else []


def split_prefill(given: list[Message]) -> tuple[list[Message], str]:
    """Return a conversation less any words that the reply is to go on from, and those words."""
    match given:
        case [*before, {"role": "assistant", "content": str(start)} as last] if not calls(last):
            return before, start
    return given, ""


def options(body: Object) -> Object:
    try:
        choice, thinking, output = (
            mapping(body.get(name), name) for name in ("tool_choice", "thinking", "output_config")
        )
    except ValueError as cause:
        raise RequestError(str(cause)) from cause
    if wanted := _impossible(body):
        raise RequestError(f"perstep cannot give {wanted}", code="unsupported_parameter")
    kind = str(choice.get("type", "auto"))
    if kind not in _TOOL_CHOICES and not (kind == "tool" and choice.get("name")):
        raise RequestError("tool_choice has the type auto, any or none, or is a tool with its name")
    shape = output.get("format") or body.get("output_format")
    return rest(body, *_TRANSLATED, *_OF_NO_EFFECT) | {
        "stop": body.get("stop_sequences"),
        "tool_choice": _TOOL_CHOICES.get(kind) or {"name": choice["name"]},
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "response_format": shape | {"strict": True} if isinstance(shape, dict) else shape,
        "may_think": thinking.get("type") != "disabled",
        "output_config.effort": output.get("effort"),
        "thinking.budget_tokens": thinking.get("budget_tokens"),
    }


def builtin_tools(body: Object) -> list[str]:
    """Return the types of the tools that Anthropic defines, of which a request has no schema."""
    kinds = (mapping(tool, "tools").get("type") for tool in listed(body.get("tools"), "tools"))
    return [str(kind) for kind in kinds if kind not in (None, "custom")]


def said(answer: Object) -> list[tuple[Message, str | None]]:
    """The results of tools that the server ran itself are left out."""
    turn, *_ = chat(_turns([{"role": "assistant", "content": answer["content"]}]))
    return [(turn.whole(), _ENDINGS.get(answer.get("stop_reason", "")))]


def is_last(event: Object) -> bool:
    return event.get("type") == "message_stop"


def gathered(events: Sequence[Object]) -> Object | None:
    answer: Object = {}
    content: dict[int, Object] = {}
    for one in events:
        match one:
            case {"type": "message_start", "message": head}:
                answer = dict(head)
            case {"type": "content_block_start", "index": index, "content_block": block}:
                content[index] = dict(block)
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                if key := _DELTAS.get(delta["type"]):
                    content[index][key] = content[index].get(key, "") + delta[key]
            case {"type": "message_delta", "delta": delta}:
                counts = rest(answer.get("usage") or {}) | rest(one.get("usage") or {})
                answer |= delta | {"usage": counts}
            case {"type": "message_stop"}:
                return answer | {"content": list(map(_with_input, content.values()))}
    return None


def error(refused: RequestError) -> Object:
    """Clients know a full context by the words that open its message."""
    usual = "invalid_request_error" if refused.status < 500 else "api_error"
    opening = "prompt is too long: " if refused.error["code"] == "context_length_exceeded" else ""
    about = {"type": _ERRORS.get(refused.status, usual), "message": f"{opening}{refused}"}
    details = {"details": {"error_code": _NO_THREAD}} if refused.error["code"] == _NO_THREAD else {}
    return {"type": "error", "error": about | details}


def _impossible(body: Object) -> str | None:
    if held := [name for name in HELD_BY_ANTHROPIC if body.get(name)]:
        return f"{held[0]}, which only Anthropic's servers have"
    if tools := builtin_tools(body):
        return f"the tool {tools[0]!r:.40}: only tools with an input_schema are supported"
    return None


def _turns(given: list[Any]) -> list[Any]:
    """Join the assistant's messages that follow each other, and its texts, as Anthropic does.

    So a prefill and the reply that went on from it come back as the one text that was sampled.
    """
    turns: list[Any] = []
    for is_reply, run in groupby(given, _is_reply):
        if not is_reply:
            turns += run
            continue
        content: list[Any] = []
        for is_text, alike in groupby((b for m in run for b in blocks.of(m["content"])), _is_text):
            parts = list(alike)
            content += [blocks.text("".join(part["text"] for part in parts))] if is_text else parts
        turns.append({"role": "assistant", "content": content or ""})
    return turns


def _is_reply(message: Any) -> bool:
    match message:
        case {"role": "assistant", "content": str() | list()}:
            return True
    return False


def _is_text(block: Any) -> bool:
    match block:
        case {"type": "text", "text": str()}:
            return True
    return False


def _with_input(block: Object) -> Object:
    """A call's arguments arrive as pieces of text. Those that a limit cut stay text."""
    text = block.pop("partial_json", "")
    return block | {"input": nested(text)} if text else block


@dataclass
class _Writer:
    """A thought is sent only if it was asked for, since clients take the first block for the text.

    Its signature is a digest. The sampled ids are found by what the whole reply says, so they are
    kept whether or not the thought comes back.
    """

    ask: Ask
    model: str
    blocks: list[Object] = field(default_factory=list)  # those begun; the last one is open

    def whole(self, replies: Sequence[Reply]) -> Object:
        [reply] = replies
        thought = reasoning_of(reply.message) if self._shows_thought else ""
        words, start, uses = reply.message["content"], self.ask.start, _uses(reply)
        text = words.removeprefix(start if words.startswith(start) else start.lstrip())
        content = [_thinking(thought)] if thought else []
        if text or not uses:
            content.append(blocks.text(text))
        return self._head() | _ending(reply) | {"content": content + uses, "usage": _usage(reply)}

    def thought(self, choice: int, text: str) -> Iterator[str]:
        if self._shows_thought:
            yield from self._more("thinking", text)

    def piece(self, choice: int, text: str, logprobs: Sequence[Object] = ()) -> Iterator[str]:
        yield from self._more("text", text)

    def end(self, replies: Sequence[Reply]) -> Iterator[str]:
        [reply] = replies
        if not _uses(reply) and not any(block["type"] == "text" for block in self.blocks):
            yield from self._open(blocks.text(""))
        for use in _uses(reply):
            yield from self._open(use | {"input": {}})
            yield self._delta("input_json", partial_json=json.dumps(use["input"]))
        yield from self._close()
        yield _event("message_delta", delta=_ending(reply), usage=_usage(reply))
        yield _event("message_stop")

    @property
    def _shows_thought(self) -> bool:
        asked = mapping(self.ask.body.get("thinking"), "thinking")
        return asked.get("type") not in (None, "disabled")

    def _more(self, kind: str, text: str) -> Iterator[str]:
        if not self.blocks or self.blocks[-1]["type"] != kind:
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield from self._open({"type": kind, kind: ""} | unsigned)
        self.blocks[-1][kind] += text
        yield self._delta(kind, **{kind: text})

    def _open(self, block: Object) -> Iterator[str]:
        yield from self._close() if self.blocks else [_event("message_start", message=self._head())]
        yield _event("content_block_start", index=len(self.blocks), content_block=block)
        self.blocks.append(block)

    def _close(self) -> Iterator[str]:
        if thought := self.blocks[-1].get("thinking"):
            yield self._delta("signature", signature=_thinking(thought)["signature"])
        yield _event("content_block_stop", index=len(self.blocks) - 1)

    def _delta(self, kind: str, **keys: str) -> str:
        delta = {"type": f"{kind}_delta"} | keys
        return _event("content_block_delta", index=len(self.blocks) - 1, delta=delta)

    def _head(self) -> Object:
        """The counts are not known until the reply ends."""
        return {
            "id": self.ask.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }


writer = _Writer


def _event(kind: str, **keys: Any) -> str:
    return event({"type": kind} | keys, kind)


def _thinking(text: str) -> Object:
    signature = hashlib.sha256(valid_text(text).encode()).hexdigest()
    return {"type": "thinking", "thinking": text, "signature": signature}


def _uses(reply: Reply) -> list[Object]:
    """This API has no room for arguments that are not an object."""
    return [
        {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": call.arguments if isinstance(call.arguments, dict) else {},
        }
        for call in calls(reply.message)
    ]


def _ending(reply: Reply) -> Object:
    if reply.cut:
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if reply.message.get("tool_calls"):
        return {"stop_reason": "tool_use", "stop_sequence": None}
    reason = "stop_sequence" if reply.stop else "end_turn"
    return {"stop_reason": reason, "stop_sequence": reply.stop}


def _usage(reply: Reply) -> Object:
    read, written = reply.usage
    return {"input_tokens": read, "output_tokens": written}
