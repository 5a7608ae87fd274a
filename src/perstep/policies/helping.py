"""A helper model as a policy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

from perstep.episode import Message, Step, Tool
from perstep.parts import Act, Chat
from perstep.settings import PolicySettings


@dataclass(frozen=True)
class ChatPolicy:
    """A teacher that plays. Its steps have no ids, so any model can learn from their text."""

    chat: Chat
    settings: PolicySettings

    @contextmanager
    def conversation(self, seed: int) -> Iterator[Act]:
        draws = Random(seed)

        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            reply = await self.chat.reply(
                messages,
                tools=tools,
                choices=choices,
                seed=draws.getrandbits(31),
                temperature=self.settings.temperature,
                max_tokens=self.settings.max_tokens,
            )
            return Step(action=reply)

        yield act
