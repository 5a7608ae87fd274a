"""A judge's server is not sent the credentials that a log holds."""

import weakref
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

from perstep.core.episode import Message, Step
from perstep.core.errors import log
from perstep.formats.credentials import Masker
from perstep.models.base import Model, Request


def masking(chat: Model, keep_credentials: bool | None = None) -> Model:
    """Return a server's model with its requests masked, and a local one as it is."""
    from perstep.models.server.model import ServerModel

    return _MaskedModel(chat) if isinstance(chat, ServerModel) and not keep_credentials else chat


class _MaskedModel(Model):
    """Says how many credentials it masked once the judge is done with it."""

    def __init__(self, chat: Model) -> None:
        self._chat, self._found = chat, set[str]()
        self.max_context, self.image_tokens = chat.max_context, chat.image_tokens
        self.prefills = chat.prefills
        weakref.finalize(self, _report, self._found)

    def with_sampling(self, **changes: Any) -> Self:
        twin = copy(self)
        twin._chat = self._chat.with_sampling(**changes)
        return twin

    async def generate(self, request: Request) -> Step:
        sent = [request.messages, list(request.tools), request.opening]
        messages, tools, start = self._masked(sent)
        clean = request._replace(messages=messages, tools=tools, begun=(), start=start)
        return await self._chat.generate(clean)

    async def reply(self, messages: list[Message], **options: Any) -> Message:
        messages, tools = self._masked([messages, list(options.pop("tools", ()))])
        return await self._chat.reply(messages, tools=tools, **options)

    async def probabilities(
        self, prompts: Sequence[list[Message]], choices: Sequence[str]
    ) -> list[list[float] | None]:
        return await self._chat.probabilities(list(map(self._masked, prompts)), choices)

    def _masked(self, value: Any) -> Any:
        masker = Masker()
        clean = masker(value)
        self._found.update(masker.found)
        return clean


def _report(found: set[str]) -> None:
    if count := len(found):
        log.warning(
            "Masked %s in requests to a judge's server; --set keep_credentials=true sends them.",
            "1 credential" if count == 1 else f"{count:,} credentials",
        )
