"""Calls to OpenAI's and Anthropic's APIs, with request and response together or apart."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from perstep.core.episode import canonical
from perstep.formats.conversation import responses
from perstep.formats.conversation.histories import Conversation, Histories
from perstep.formats.conversation.messages import Said, message, tool_schemas
from perstep.formats.conversation.transcripts import transcript
from perstep.formats.plain_keys import PLAIN_KEYS, plain_facts
from perstep.formats.readers import chat
from perstep.formats.records import Drafts, Object, Record
from perstep.formats.values import listed, mapping, nested, rest, usage

_SIDE = re.compile("request|response|req|resp?", re.IGNORECASE)
_CONTENT = ("messages", "input", "system", "instructions", "tools", "functions")


def matches(record: Object) -> bool:
    if "request" in record:
        return _has_history(_body(record["request"]))
    if "response" in record:
        return _has_history(record) and _is_response(_body(record["response"]))
    return _is_request(record) or _is_response(record)


def episodes(records: Iterable[Record]) -> Drafts:
    histories = Histories()
    found: dict[Conversation, tuple[Record, Object]] = {}
    by_response: dict[str, Conversation] = {}
    for record, around, request, response in _calls(records):
        with record.checked():
            asked, answered = request_messages(request), reply(response)
            if before := by_response.pop(request.get("previous_response_id") or "", None):
                new = asked[bool(request.get("instructions")) :] + answered
                conversation = histories.extend(before, new, answered)
            else:
                conversation = histories.add(asked, answered)
            if response.get("id"):
                by_response[response["id"]] = conversation
            facts, meta = plain_facts(around)
            _, draft = found.setdefault(conversation, (record, {"id": response.get("id")}))
            draft |= facts | _ending(response, bool(answered), facts)
            draft["meta"] = draft.get("meta", {}) | meta | rest(request, *_CONTENT)
            if tools := request.get("tools") or request.get("functions"):
                draft["tools"] = tool_schemas(tools)
    for conversation, (record, draft) in found.items():
        yield record, draft | transcript(conversation.said, draft.get("meta"))


def request_messages(request: Object) -> list[Said]:
    opening = chat.system(request.get("system") or request.get("instructions"))
    if "input" in request:
        return opening + responses.items(request["input"], "input")
    return opening + chat.conversation(request.get("messages"), "messages")


def reply(response: Object) -> list[Said]:
    """Return what a response says. Of several choices, the others go to `meta`."""
    meta = rest(response, "choices", "output", "content", "role", "type", "object", *_CONTENT)
    if choices := listed(response.get("choices"), "choices"):
        said = [*message({"role": "assistant"} | choices[0]["message"])]
        meta |= rest(choices[0], "message", "index") | rest({"alternatives": choices[1:]})
    elif "content" in response:
        said = [*message({"role": "assistant", "content": response["content"]})]
    else:
        said = responses.items(response.get("output"), "output")
    for last in [one for one in said if one.acts][-1:]:
        last.meta |= meta | usage(meta.get("usage"))
    return said


def _calls(records: Iterable[Record]) -> Iterator[tuple[Record, Object, Object, Object]]:
    """Pair a response with the last request in its file, or in the file that is named like it."""
    waiting: dict[object, Record] = {}
    for record in records:
        with record.checked():
            value = mapping(record.value, "a request or a response")
            name = record.file.parent, _SIDE.sub("", record.file.name)
            if "request" in value:
                around = rest(value, "request", "response", "id")
                yield record, around, _body(value["request"]), _body(value.get("response"))
            elif "response" in value:
                request = {key: value[key] for key in _CONTENT if key in value}
                around = rest(value, "response", "id", *_CONTENT)
                yield record, around, request, _body(value["response"])
            elif _has_history(value):
                if unanswered := waiting.pop(name, None):
                    yield unanswered, {}, unanswered.value, {}
                waiting[name] = record
            elif _is_response(value):
                asked = waiting.pop(name, None)
                yield asked or record, {}, asked.value if asked else {}, value
            else:
                raise ValueError("expected a request or a response")
    yield from ((record, {}, record.value, {}) for record in waiting.values())


def _ending(response: Object, answered: bool, facts: Object) -> Object:
    if error := response.get("error") or facts.get("reason"):
        cause = error.get("message", error) if isinstance(error, dict) else error
        return {"status": "failed", "reason": canonical(cause)}
    return {"status": "done" if answered else "open", "reason": None}


def _body(side: Any) -> Object:
    side = nested(side)
    body = nested(side.get("body", side)) if isinstance(side, dict) else None
    return body if isinstance(body, dict) else {}


def _has_history(request: Object) -> bool:
    return "messages" in request or ("input" in request and "model" in request)


def _is_request(record: Object) -> bool:
    """A finished conversation ends with the model's message, or says how it went."""
    if "model" not in record or not _has_history(record) or "output" in record:
        return False
    history = record.get("messages", record.get("input"))
    last = history[-1] if isinstance(history, list) and history else {}
    is_scored = any(name in record for names in PLAIN_KEYS.values() for name in names)
    return isinstance(last, dict) and last.get("role") != "assistant" and not is_scored


def _is_response(record: Object) -> bool:
    if isinstance(error := record.get("error"), dict) and record.keys() <= {"error", "type"}:
        return "message" in error
    if isinstance(choices := record.get("choices"), list):
        return bool(choices) and isinstance(choices[0], dict) and "message" in choices[0]
    is_anthropic = record.get("type") == "message" and "stop_reason" in record
    return is_anthropic or record.get("object") == "response"
