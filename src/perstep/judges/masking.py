"""A judge's server is not sent the credentials that a log holds."""

import weakref
from collections.abc import Sequence
from typing import Any

from perstep.core.episode import Message
from perstep.core.errors import log
from perstep.core.protocols import Chat
from perstep.formats.credentials import Masker


def masking(chat: Chat, keep_credentials: bool | None = None) -> Chat:
    """Return a server's model with its requests masked, and a local one as it is."""
    from perstep.models.server.helper import ServerChat

    return _MaskedChat(chat) if isinstance(chat, ServerChat) and not keep_credentials else chat


class _MaskedChat:
    """Says how many credentials it masked once the judge is done with it."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._found = chat, set[str]()
        self.max_context, self.image_tokens = chat.max_context, getattr(chat, "image_tokens", 0)
        weakref.finalize(self, _report, self._found)

    def count(self, text: str) -> int:
        return self._chat.count(text)

    async def reply(self, messages: list[Message], **options: Any) -> Message:
        messages, tools = self._masked([messages, list(options.pop("tools", ()))])
        return await self._chat.reply(messages, tools=tools, **options)

    async def odds(
        self, prompts: Sequence[list[Message]], choices: Sequence[str]
    ) -> list[list[float] | None]:
        return await self._chat.odds(list(map(self._masked, prompts)), choices)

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
