"""Noticing, from the usage that it reports, that a server cut a prompt to fit and did not say."""

import re
from collections.abc import Sequence

from perstep.core import media
from perstep.core.episode import Message, canonical
from perstep.core.steps import reasoning_of, strip_reasoning
from perstep.models.server.client import Server
from perstep.models.server.errors import NoAnswerError
from perstep.models.server.wire import Completion

SHORTEST_CUT = 1000  # tokens; no server cuts to fewer, and some report a small stand-in figure
_REMEMBERED = 10_000
_PIECE = re.compile(rb"[A-Za-z'\x80-\xff]+|\d{1,3}|[!-&(-/:-@\[-`{-~]+(?![A-Za-z])")

_counted: dict[int, int] = {}  # the tokens of recent prompts, by their hash


def fewest_tokens(messages: Sequence[Message]) -> int:
    """Bound the tokens from below: tokenizers split at least at words, numbers and punctuation."""
    pieces = 0
    for message in messages:
        content = message.get("content") or ""
        parts = [{"text": content}] if isinstance(content, str) else content
        text = " ".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        text = strip_reasoning(text) if message.get("role") == "assistant" else text
        pieces += len(_PIECE.findall(media.without_images(text)[0].encode(errors="replace")))
    return int(0.9 * pieces)


def require_whole(server: Server, messages: Sequence[Message], completion: Completion) -> None:
    """Refuse a reply that was written after only a part of the messages."""
    if not (used := completion.used):
        return
    read, context = completion.tokens_read, server.loaded_context
    fewest = _after_earlier_turns(server, messages, read) if context else 0
    if read >= SHORTEST_CUT and read < (fewest := max(fewest, fewest_tokens(messages))):
        cause = f"read only {read:,} tokens of a prompt of {fewest:,} or more"
    elif context and sum(used) > context:
        cause = f"dropped part of the prompt to fit its reply into {context:,} tokens"
    else:
        return
    raise NoAnswerError(
        f"{server.url} {cause}: give it a longer context (for Ollama, OLLAMA_CONTEXT_LENGTH), "
        "or lower history or judge_context"
    )


def _after_earlier_turns(server: Server, messages: Sequence[Message], read: int) -> int:
    """Bound the tokens by the count for the turn before, as Ollama drops only the oldest turns."""

    def name(some: Sequence[Message]) -> int:
        return hash(canonical([server.url, server.model, list(some)]))

    if len(_counted) > _REMEMBERED:
        _counted.clear()
    _counted[name(messages)] = read
    last = max((n for n, said in enumerate(messages) if said["role"] == "assistant"), default=0)
    if any(reasoning_of(said) and said.get("tool_calls") for said in messages[:last]):
        return 0  # a template may have shown those thoughts then, and not now
    return _counted.get(name(messages[:last]), 0) + fewest_tokens(messages[last:])
