"""Bounding what a relayed request may cost."""

from urllib.parse import urlsplit

from perstep.formats.records import Object
from perstep.models.server.address import LIMIT_FIELDS
from perstep.models.server.client import most_input_tokens
from perstep.models.usage import Usage
from perstep.serve import responses
from perstep.serve.ask import Ask, RequestError


def has_limit(ask: Ask) -> bool:
    return any(ask.body.get(name) is not None for name in LIMIT_FIELDS)


def limit_field(ask: Ask, url: str) -> str:
    """OpenAI's reasoning models refuse `max_tokens`, and some other servers know nothing else."""
    if ask.dialect is responses:
        return "max_output_tokens"
    is_openai = str(urlsplit(url).hostname).endswith((".openai.com", ".azure.com"))
    return "max_completion_tokens" if is_openai else "max_tokens"


def most_usage(ask: Ask, body: Object, is_recalled: bool) -> Usage:
    """Return the most tokens that a request with a limit can take, or refuse it."""
    unseen = [name for name in ("conversation", "prompt", "background") if body.get(name)]
    unseen += ["a tool that the server runs" for tool in ask.tools if "function" not in tool]
    if not is_recalled:
        unseen.append("a previous response that is not open here")
    if unseen:
        raise RequestError(f"max_cost cannot bound a request with {unseen[0]}")
    limits = [body[name] for name in LIMIT_FIELDS if body.get(name) is not None]
    if not all(isinstance(count, int) and 0 < count < 2**31 for count in [*limits, choices(body)]):
        raise RequestError("under max_cost, n and the limit on tokens must be positive integers")
    recalled = {"input": ask.messages} if body.get("previous_response_id") else {}
    return Usage(most_input_tokens(body | recalled), max(limits) * choices(body))


def choices(body: Object) -> int:
    count: int = body.get("n") or 1
    return count
