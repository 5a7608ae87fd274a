"""A helper model as a policy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from perstep.core.episode import Message, Step, Tool, content_of, text_of
from perstep.core.settings import PolicySettings
from perstep.models.base import Act, Model, Turn, before_stop
from perstep.models.limits import requested_tokens


@dataclass(frozen=True)
class TeacherPolicy:
    """A teacher that plays. Its steps have no ids, so any model can learn from their text.

    A reply that fills `max_tokens` is taken as cut short, so that its end is not learned.
    """

    chat: Model
    settings: PolicySettings

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
        draws, usual = np.random.default_rng(seed), self.settings.reply_tokens(thinks=False)

        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            limit = self.settings.max_tokens or requested_tokens() or usual
            reply = await self.chat.reply(
                messages,
                tools=tools,
                choices=choices,
                seed=int(draws.integers(2**31)),
                temperature=self.settings.temperature,
                max_tokens=limit,
            )
            said = "" if choices else content_of(reply)
            if (kept := before_stop(said, self.settings.stop)) != said:
                return Step(action=reply | {"content": kept})
            is_cut = not choices and self.chat.count(text_of(reply)) >= limit
            return Step(action=reply, meta={"cut": True} if is_cut else {})

        yield act
