"""One chat request, in the form that a given provider takes."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from perstep.core.episode import Message, Tool
from perstep.core.errors import InputError
from perstep.core.settings import FormatSettings
from perstep.models.reply_format import ANY_OBJECT, ReplyFormat
from perstep.models.server import responses
from perstep.models.server.client import Body, Server
from perstep.models.server.errors import (
    NoAnswerError,
    RejectedError,
    ReplyLimitError,
    UnfinishedError,
)
from perstep.models.server.truncation import require_whole
from perstep.models.server.wire import Completion


def request_body(
    server: Server,
    messages: Sequence[Message],
    tools: Sequence[Tool] = (),
    *,
    seed: int,
    temperature: float,
    max_tokens: int,
    stop: Sequence[str] = (),
    top_p: float = 1.0,
    chat_format: FormatSettings | None = None,
) -> Body:
    """Return a request in the fields that OpenAI defines, any for the template, and the user's."""
    body: Body = {
        "messages": [_sendable(message) for message in messages],
        "temperature": temperature,
        "max_tokens": max_tokens + server.options.thinking_tokens,
        "seed": seed % 2**31,
    }
    if top_p < 1:
        body["top_p"] = top_p
    if chat_format and chat_format.template_kwargs:
        body["chat_template_kwargs"] = chat_format.template_kwargs
    body |= {key: list(value) for key, value in (("tools", tools), ("stop", stop)) if value}
    return body | server.options.extra_body


def format_fields(wanted: ReplyFormat, tools: Sequence[Tool]) -> Body:
    """Return the fields that ask a server for a reply's format."""
    body: Body = {}
    if wanted.json_schema == ANY_OBJECT:
        body["response_format"] = {"type": "json_object"}
    elif wanted.json_schema is not None:
        schema = {"name": "answer", "schema": wanted.json_schema, "strict": wanted.strict}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if tools and wanted.tool_choice == "required":
        body["tool_choice"] = "required"
    if tools and not wanted.parallel_tool_calls:
        body["parallel_tool_calls"] = False
    if wanted.top_logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": wanted.top_logprobs}
    return body


def require_own_format(server: Server, settings: FormatSettings) -> None:
    """Refuse the settings that only a local model can follow."""
    for name in ("chat_template", "response_template", "renderer"):
        if getattr(settings, name):
            raise InputError(f"setting {name} is for a local model: {server.url} has its own")


async def ask(server: Server, body: Body) -> Completion:
    """Send a request, and mend it for as long as the server's refusals say how."""
    quirks, over_rate = server.quirks, None
    while True:
        sent = quirks.applied(body), quirks.needs_responses(body)
        try:
            completion = await (responses.ask(server, sent[0]) if sent[1] else server.chat(sent[0]))
        except ReplyLimitError as error:
            body = body | {"max_tokens": error.fits}
            if error.bound == "model":
                quirks.longest_reply = error.fits
            elif error.bound == "rate":
                over_rate = error
        except RejectedError as error:
            quirks.learn(server.model, error, *sent)
            if sent == (quirks.applied(body), quirks.needs_responses(body)):
                raise
        else:
            if over_rate and completion.is_cut:
                raise NoAnswerError(f"a rate limit left no room for the whole reply: {over_rate}")
            require_whole(server, body["messages"], completion)
            quirks.thinks |= completion.has_thought
            is_mere_thought = completion.has_thought and completion.is_blank
            if not (is_mere_thought and "stop" in sent[0] and not completion.is_cut):
                return completion
            quirks.fields.add("stop")  # one ended the thought; the caller cuts the answer itself


def require_answer(server: Server, completion: Completion) -> None:
    """Refuse a reply that a limit or a filter emptied, or that is a thought and nothing more."""
    if not completion.is_blank:
        return
    if completion.is_cut:
        raise UnfinishedError(
            f"{server.model} reached its limit on tokens before it answered: "
            "raise max_tokens, or add thinking_tokens=N to its options"
        )
    if completion.choices[0].finish_reason == "content_filter":
        raise NoAnswerError(f"the content filter of {server.url} withheld the reply")
    if completion.has_thought:
        raise NoAnswerError(f"{server.model} thought, but gave no answer")


def _sendable(message: Message) -> Message:
    """Wrap arguments that are not JSON, or a server would refuse the whole history for them."""
    if not message.get("tool_calls"):
        return message
    return message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", {})
    arguments = function.get("arguments", "{}")
    try:
        from_json(arguments)
    except TypeError:
        return call | {"function": function | {"arguments": json.dumps(arguments)}}
    except ValueError:
        return call | {"function": function | {"arguments": json.dumps({"not_json": arguments})}}
    return call
