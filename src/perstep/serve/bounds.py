"""Bounding what a relayed request may cost."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from perstep.formats.records import Object
from perstep.models.server.address import LIMIT_FIELDS
from perstep.models.server.client import most_input_tokens
from perstep.models.usage import Usage
from perstep.serve import messages, responses
from perstep.serve.ask import Ask, RequestError

_RUN_BY_CLIENT = ("bash_", "computer_", "memory_", "text_editor_")
_TOOL_PROMPT = 4096  # room for what Anthropic tells a model about tools, and about each of its own


def has_limit(ask: Ask) -> bool:
    return any(ask.body.get(name) is not None for name in LIMIT_FIELDS)


def limit_field(ask: Ask, url: str) -> str:
    """OpenAI's reasoning models refuse `max_tokens`, and some other servers know nothing else."""
    if ask.dialect is responses:
        return "max_output_tokens"
    if ask.dialect is messages:
        return "max_tokens"
    is_openai = str(urlsplit(url).hostname).endswith((".openai.com", ".azure.com"))
    return "max_completion_tokens" if is_openai else "max_tokens"


def most_usage(ask: Ask, body: Object, is_recalled: bool) -> Usage:
    """Return the most tokens that a request with a limit can take, or refuse it."""
    unseen = [name for name in ("conversation", "prompt", "background") if body.get(name)]
    unseen += ["a tool that the server runs" for tool in ask.tools if "function" not in tool]
    if ask.dialect is messages:
        unseen += _added_by_anthropic(ask)
    if not is_recalled:
        unseen.append("a previous response that is not open here")
    if unseen:
        raise RequestError(f"max_cost cannot bound a request with {unseen[0]}")
    limits = [body[name] for name in LIMIT_FIELDS if body.get(name) is not None]
    if not all(isinstance(count, int) and 0 < count < 2**31 for count in [*limits, choices(body)]):
        raise RequestError("under max_cost, n and the limit on tokens must be positive integers")
    recalled = {"input": ask.messages} if body.get("previous_response_id") else {}
    read = _most_of_messages(ask) if ask.dialect is messages else most_input_tokens(body | recalled)
    return Usage(read, max(limits) * choices(body))


def choices(body: Object) -> int:
    count: int = body.get("n") or 1
    return count


def _added_by_anthropic(ask: Ask) -> Iterator[str]:
    """Yield what makes Anthropic read more than a request holds, or answer it more than once."""
    yield from filter(ask.body.get, (*messages.HELD_BY_ANTHROPIC, "fallbacks", "resumption"))
    for kind in messages.builtin_tools(ask.body):
        if not kind.startswith(_RUN_BY_CLIENT):
            yield "a tool that the server runs"
    if "compact_" in str(ask.body.get("context_management")):
        yield "compaction"
    for block in _blocks(ask.body.get("messages")):
        match block:
            case {"source": {"type": "file"}} | {"type": "document", "source": {"type": "url"}}:
                yield "a file that the server fetches"


def _most_of_messages(ask: Ask) -> int:
    """Images are counted as the record has them. A sealed thought may be read in full."""
    sealed = [
        block.get("signature") or block.get("data")
        for block in _blocks(ask.body.get("messages"))
        if block.get("type") in ("thinking", "redacted_thinking")
    ]
    shown = {"system": ask.start, "messages": [ask.messages, sealed]}
    prompts = bool(ask.tools) + len(messages.builtin_tools(ask.body))
    return most_input_tokens(ask.body | shown) + prompts * _TOOL_PROMPT


def _blocks(content: Any) -> Iterator[Object]:
    """Yield the objects in a list, and those in the content of each."""
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict):
            yield block
            yield from _blocks(block.get("content"))
