"""A chat request by way of OpenAI's Responses API, where reasoning models may call tools."""

from collections.abc import Iterator
from typing import Any

from pydantic import model_validator

from perstep.core import media
from perstep.core.episode import Message, content_of
from perstep.models.server.client import Body, Server
from perstep.models.server.wire import Completion

THOUGHTS = "reasoning_items"  # in a reply that calls tools: its thoughts, encrypted, to send back
_LEAST_LIMIT = 16
_CHAT_ONLY = ("seed", "stop", "logprobs", "top_logprobs", "max_tokens", "max_completion_tokens")
_NESTED = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}


async def ask(server: Server, chat: Body) -> Completion:
    """Nothing is stored at the provider: each request holds the whole conversation."""
    body = {key: value for key, value in chat.items() if key not in _CHAT_ONLY}
    limit = chat.get("max_tokens") or chat["max_completion_tokens"]
    body["max_output_tokens"] = max(_LEAST_LIMIT, limit)
    body["input"] = [item for message in body.pop("messages") for item in _items(message)]
    if "tools" in body:
        usual = {"type": "function", "strict": False, "parameters": None}
        body["tools"] = [usual | tool["function"] for tool in body["tools"]]
    if wanted := body.pop("response_format", None):
        flattened = {"type": wanted["type"]} | wanted.get("json_schema", {})
        body["text"] = body.get("text", {}) | {"format": flattened}
    for flat, (table, key) in _NESTED.items():
        if flat in body:
            body[table] = body.get(table, {}) | {key: body.pop(flat)}
    root, is_deployment, _ = server.url.partition("/openai/deployments/")
    url = f"{root}/openai/v1" if is_deployment else root
    stateless = {"store": False, "include": ["reasoning.encrypted_content"]}
    return await server.post(f"{url}/responses", stateless | body, _Response)


def _items(message: Message) -> Iterator[Body]:
    content, role = message.get("content"), message["role"]
    if isinstance(content, list):
        content = content_of(message) if role == "assistant" else list(map(_part, content))
    if role == "tool":
        call = message.get("tool_call_id")
        yield {"type": "function_call_output", "call_id": call, "output": content or ""}
        return
    yield from message.get(THOUGHTS, ())
    if content or not message.get("tool_calls"):
        yield {"role": role, "content": content or ""}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call.get("id")} | call["function"]


def _part(part: Any) -> Body:
    if url := media.url_of(part):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_text", "text": content_of({"content": [part]})}


class _Response(Completion):
    @model_validator(mode="before")
    @classmethod
    def _as_completion(cls, response: Any) -> Body:
        try:
            usage = response.get("usage") or {}
            reason = (response.get("incomplete_details") or {}).get("reason") or "stop"
            ending = reason if reason in ("stop", "content_filter") else "length"
            return {
                "choices": [{"message": _message(response["output"]), "finish_reason": ending}],
                "usage": {
                    "prompt_tokens": usage.get("input_tokens"),
                    "completion_tokens": usage.get("output_tokens"),
                    "completion_tokens_details": usage.get("output_tokens_details"),
                },
            }
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError("it is not in the shape of the Responses API") from error


def _message(output: list[Body]) -> Message:
    parts = [part for item in output if item["type"] == "message" for part in item["content"]]
    calls = [
        {"id": item["call_id"], "function": {key: item[key] for key in ("name", "arguments")}}
        for item in output
        if item["type"] == "function_call"
    ]
    thoughts = [item for item in output if item.get("encrypted_content") and calls]
    text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
    return {"content": text, "tool_calls": calls, THOUGHTS: thoughts}
