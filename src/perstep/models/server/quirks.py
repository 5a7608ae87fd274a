"""What a server's refusals have taught about the requests that it takes."""

import re
from dataclasses import dataclass, field
from typing import Any

from perstep.core.errors import log
from perstep.models.server.errors import RejectedError, ceiling

_DISPENSABLE = (
    *("logprobs", "seed", "stop", "temperature", "top_p"),
    *("response_format", "parallel_tool_calls", "tool_choice"),
)
_OF_EVERY_MESSAGE = {"role", "content", "tool_calls", "tool_call_id"}
_REFUSAL = re.compile(
    r"unsupported|not support|unknown|unrecognized|unexpected|not (permitted|allowed|enabled)"
    r"|deprecated|cannot both|may only be|non-whitespace",
    re.IGNORECASE,
)


@dataclass
class Quirks:
    fields: set[str] = field(default_factory=set)  # of a request, that it does not take
    message_keys: set[str] = field(default_factory=set)
    limit_field: str = "max_tokens"
    longest_reply: int | None = None
    top_logprobs: int | None = None
    chat_refuses: set[bool] = field(default_factory=set)  # by whether a request has tools
    may_skip_reasoning: bool = False  # the chat route takes tools from a model that does not think
    lacks_responses: bool = False
    thinks: bool = False

    def needs_responses(self, body: dict[str, Any]) -> bool:
        return ("tools" in body) in self.chat_refuses and not self.lacks_responses

    def applied(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return a chat request as this server takes it."""
        kept = {key: value for key, value in body.items() if key not in self.fields}
        kept["messages"] = [
            {key: value for key, value in message.items() if key not in self.message_keys}
            for message in body["messages"]
        ]
        limit = kept.pop("max_tokens")
        kept[self.limit_field] = min(limit, self.longest_reply or limit)
        if "logprobs" in self.fields:
            kept.pop("top_logprobs", None)
        elif self.top_logprobs and "top_logprobs" in kept:
            kept["top_logprobs"] = min(kept["top_logprobs"], self.top_logprobs)
        if self.lacks_responses and "tools" in kept:
            kept.setdefault("reasoning_effort", "none")
        return kept

    def learn(
        self, model: str, error: RejectedError, sent: dict[str, Any], by_responses: bool
    ) -> None:
        """Note what a refusal of this request says to change, if it says anything."""
        cause, top = error.cause, sent.get("top_logprobs", 0)
        if by_responses and (error.status in (404, 405, 501) or "/responses" in cause):
            if self.may_skip_reasoning and not self.lacks_responses:
                log.warning(f"{model} does not think: its server takes tools only on that term.")
                self.lacks_responses = True
        elif "/responses" in cause:
            self.chat_refuses.add("tools" in sent)
            self.may_skip_reasoning |= "reasoning_effort" in cause
        elif (
            top > 1 and "logprobs" in cause and re.search(r"less than|greater than|between", cause)
        ):
            self.top_logprobs = ceiling(cause, top, least=1)
        elif _REFUSAL.search(cause):
            self._leave_out(model, cause, sent)

    def _leave_out(self, model: str, cause: str, sent: dict[str, Any]) -> None:
        own_keys = {key for message in sent["messages"] for key in message} - _OF_EVERY_MESSAGE
        if "max_tokens" in sent and "max_completion_tokens" in cause:
            self.limit_field = "max_completion_tokens"
        elif named := {key for key in own_keys if re.search(rf"['\"`.]{re.escape(key)}\b", cause)}:
            self.message_keys |= named
        else:
            for key in _DISPENSABLE:
                if key in sent and re.search(rf"(?i)(\b|_){key}(_sequences)?\b", cause):
                    if key not in self.fields:
                        log.warning(f"{model} does not take {key}, so it is left out.")
                    self.fields.add(key)
                    return
