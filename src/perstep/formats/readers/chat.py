"""A conversation in one record: OpenAI chat or Responses, Anthropic, ShareGPT, mini-SWE-agent."""

from collections.abc import Iterable
from typing import Any

from perstep.formats.conversation import responses
from perstep.formats.conversation.messages import Said, chat, message, tool_schemas
from perstep.formats.conversation.transcripts import transcript
from perstep.formats.records import Drafts, Object, Record, each
from perstep.formats.values import key, nested, number, rest, truth, usage

LISTS = ("messages", "conversations", "conversation")
OBVIOUS = {
    "id": ("id", "episode_id", "conversation_id", "session_id"),
    "task": ("task_id", "instance_id", "problem_id", "question_id", "task"),
    "group": ("group",),
    "outcome": ("outcome", "reward"),
    "success": ("success", "resolved", "is_correct", "passed", "kto_tag"),
    "reference": ("reference", "ground_truth"),
}


def matches(record: Object) -> bool:
    return any(isinstance(nested(record.get(name)), list) for name in LISTS) or (
        is_message_list(record.get("prompt")) and is_message_list(record.get("completion"))
    )


def episodes(records: Iterable[Record]) -> Drafts:
    return each(_episode, records)


def is_message_list(value: Any) -> bool:
    found = nested(value)
    return isinstance(found, list) and any(isinstance(m, dict) and "role" in m for m in found)


def conversation(messages: Any, name: str) -> list[Said]:
    """Read a list of chat messages or of Responses items."""
    read = responses.items if responses.has_items(messages := nested(messages)) else chat
    return read(messages, name)


def system(content: Any) -> list[Said]:
    return [*message({"role": "system", "content": content})] if content else []


def obvious(record: Object) -> tuple[Object, Object]:
    """Return what a record's top-level keys plainly say of the episode, and the other keys."""
    facts, others = {}, rest(record)
    for fact, names in OBVIOUS.items():
        for name in names:
            if name in others and (
                fact == "reference" or not isinstance(others[name], dict | list)
            ):
                facts[fact] = as_fact(fact, others.pop(name), name)
                break
    if "error" in others and facts.get("outcome") is None and facts.get("success") is None:
        facts |= {"status": "failed", "reason": str(others.pop("error"))}
    return facts, others | usage(others.get("usage"))


def as_fact(fact: str, value: Any, name: str) -> Any:
    if fact in ("outcome", "success"):
        return number(value, name) if fact == "outcome" else truth(value, name)
    return value if fact == "reference" else key(value)


def _episode(record: Object) -> Object:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with 'messages', got {record!r:.60}")
    names = [name for name in LISTS if record.get(name) is not None][:1]
    names = names or [
        name for name in ("prompt", "completion") if is_message_list(record.get(name))
    ]
    if not names:
        raise ValueError("expected a list of 'messages'")
    said = [one for name in names for one in conversation(record[name], name)]
    facts, meta = obvious(rest(record, *names, "system", "tools", "functions"))
    tools = tool_schemas(record.get("tools") or record.get("functions"))
    return transcript(system(record.get("system")) + said, meta) | facts | {"tools": tools}
