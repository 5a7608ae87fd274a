"""What a span's attributes say, by OpenTelemetry's GenAI conventions or OpenInference's."""

from typing import Any

from perstep.core.episode import Tool
from perstep.formats.conversation.messages import Said, call, chat, message, say, tool_schemas
from perstep.formats.readers.chat import system
from perstep.formats.readers.spans import Span, under
from perstep.formats.records import Object
from perstep.formats.values import listed, nested, number, rest, usage

_INPUTS = ("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt")
_OUTPUTS = ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion")
_RESULTS = ("gen_ai.tool.call.result", "output.value", "gen_ai.output", "output")


def is_tool(span: Span) -> bool:
    kind = attribute(span, "gen_ai.operation.name", "openinference.span.kind")
    return kind in ("execute_tool", "TOOL")


def attribute(span: Span, *names: str) -> Any:
    """Return the first of these that the span has."""
    return next((found for name in names if (found := under(span.attributes, name))), None)


def request(span: Span) -> list[Said]:
    if not (given := attribute(span, *_INPUTS)) or isinstance(given, dict):
        return []
    said = [say("user", given)] if isinstance(given, str) else _messages(given, "user")
    return system(attribute(span, "gen_ai.system_instructions")) + said


def reply(span: Span) -> list[Said]:
    if given := attribute(span, *_OUTPUTS):
        is_text = isinstance(given, str)
        said = [say("assistant", given)] if is_text else _messages(given, "assistant")
    else:
        said = _any_agents_reply(span)
    counts = attribute(span, "gen_ai.usage") or {
        f"{side}_tokens": count
        for side, count in (attribute(span, "llm.token_count") or {}).items()
    }
    model = attribute(span, "gen_ai.response.model", "gen_ai.request.model", "llm.model_name")
    sides = ("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens")
    for one in [one for one in said if one.acts][-1:]:
        one.meta |= usage({name: counts.get(name) for name in sides})
        one.meta |= rest({"model": model, "span": span.id})
        one.step["feedback"] = evaluations(span)
    return said


def ending(span: Span) -> Object:
    """Return why the model stopped, where the span says so apart from its messages."""
    return {"finish_reason": attribute(span, "gen_ai.response.finish_reasons", "llm.finish_reason")}


def result(span: Span) -> Said:
    """Return a tool span as the tool's message."""
    texts = [span.attributes.get(name) for name in (*_RESULTS, "gcp.vertex.agent.tool_response")]
    raw = {
        "role": "tool",
        "content": next((text for text in texts if text is not None), span.error),
        "name": attribute(span, "gen_ai.tool.name", "tool.name"),
        "tool_call_id": attribute(span, "gen_ai.tool.call.id", "tool_call.id", "tool.id"),
        "is_error": True if span.error else None,
    }
    return [*message(raw)][-1]


def tools(span: Span) -> list[Tool]:
    given = attribute(span, "gen_ai.tool.definitions", "llm.request.functions", "llm.tools")
    schemas = [one.get("tool", {}).get("json_schema", one) for one in listed(given, "tools")]
    return tool_schemas(schemas)


def evaluations(span: Span) -> list[Object]:
    if not (given := attribute(span, "gen_ai.evaluation")):
        return []
    score = given.get("score", {})
    value = number(score.get("value"), "gen_ai.evaluation.score.value")
    text = given.get("explanation") or score.get("label")
    return [{"source": given.get("name", "evaluation"), "score": value, "text": text}]


def _messages(given: Any, role: str) -> list[Said]:
    messages = [given] if isinstance(given, dict) else given
    return chat([{"role": role} | _unwrapped(one) for one in messages])


def _unwrapped(raw: Object) -> Object:
    """OpenInference names each level: `message.contents.0.message_content.text`."""
    raw = raw.get("message", raw)
    found = rest(raw, "contents", "function_call_name", "function_call_arguments_json")
    if "contents" in raw:
        parts = [part.get("message_content", part) for part in raw["contents"]]
        found["content"] = [
            p | {"image": p["image"].get("image")} if "image" in p else p for p in parts
        ]
    if "function_call_name" in raw:
        arguments = raw.get("function_call_arguments_json")
        found["tool_calls"] = [call(raw["function_call_name"], arguments)]
    elif "tool_calls" in found:
        found["tool_calls"] = [
            c.get("tool_call", c) for c in listed(raw["tool_calls"], "tool_calls")
        ]
    return found


def _any_agents_reply(span: Span) -> list[Said]:
    """any-agent writes text, or a list of calls, under `gen_ai.output`."""
    text = span.attributes.get("gen_ai.output")
    if text is None or attribute(span, "gen_ai.operation.name") != "call_llm":
        return []
    if not isinstance(made := nested(text), list) or "tool.name" not in str(made[:1]):
        return [say("assistant", text)]
    calls = [call(one["tool.name"], one.get("tool.args")) for one in made]
    return [say("assistant", "", tool_calls=calls)]
