"""Items of OpenAI's Responses API as chat messages. Adjacent items of the model are one turn."""

from typing import Any

from perstep.core import media
from perstep.core.episode import text_of
from perstep.formats.conversation.messages import Said, call, message, say
from perstep.formats.records import Object
from perstep.formats.values import listed, mapping, nested, rest


def has_items(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_item, value))


def is_item(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) and not item.get("role") else None
    return isinstance(kind, str) and kind.endswith(("_call", "_call_output", "reasoning"))


def is_incomplete(given: Any) -> bool:
    """Say whether the model was stopped within the last of these items."""
    last = given[-1] if isinstance(given, list) and given else None
    return isinstance(last, dict) and last.get("status") == "incomplete"


def items(given: Any, name: str) -> list[Said]:
    if isinstance(given := nested(given), str):
        return [say("user", given)]
    result: list[Said] = []
    for index, item in enumerate(listed(given, name)):
        try:
            for said in _item(mapping(item, "an item")):
                said.at = index
                if said.acts and result and result[-1].acts:
                    extend(result[-1], said)
                else:
                    result.append(said)
        except ValueError as error:
            raise ValueError(f"{name}[{index}]: {error}") from None
    return result


def extend(turn: Said, piece: Said) -> None:
    """Add a later piece of one assistant message to the first."""
    for name, value in piece.message.items():
        before = turn.message.get(name)
        if not before or not value or name not in ("content", "reasoning_content", "tool_calls"):
            turn.message[name] = before or value
        elif isinstance(before, str) and isinstance(value, str):
            turn.message[name] = f"{before}\n{value}"
        else:
            turn.message[name] = _parts(before) + _parts(value)
    turn.meta |= piece.meta


def _parts(content: Any) -> list[Object]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _item(item: Object) -> list[Said]:
    kind = item.get("type") or "message"
    if kind == "message" or item.get("role"):
        return [*message(rest(item, "type", "id", "status"))]
    if kind == "reasoning":
        parts = listed(item.get("content"), "content") or listed(item.get("summary"), "summary")
        thought = text_of({"content": parts})
        return [say("assistant", "", **rest({"reasoning_content": thought}))]
    if kind.endswith("_output"):
        output = item.get("output")
        if kind == "computer_call_output" and (screenshot := media.url_of(output)):
            output = [media.part_of(screenshot)]
        return [*message({"role": "tool", "content": output, "tool_call_id": item.get("call_id")})]
    if not kind.endswith("_call"):
        return [say("system", item)]
    own = rest(item, "type", "id", "call_id", "status")
    arguments = item.get("arguments", item.get("input", own))
    name = item.get("name") or kind.removesuffix("_call")
    made = call(name, arguments, item.get("call_id") or item.get("id"))
    return [say("assistant", "", tool_calls=[made])]
