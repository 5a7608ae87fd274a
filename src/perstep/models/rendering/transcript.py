"""One episode's conversation as ids. What the model wrote is never encoded again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from perstep.core.episode import Message, Tool
from perstep.core.steps import reasoning_of
from perstep.engine.tree import Ids
from perstep.models.rendering.codec import BREAK
from perstep.models.rendering.renderer import Renderer

_CUE = 8  # characters before a reply that mark its place in a prompt


@dataclass
class _Reply:
    message: Message  # held so that its `id` stays its own
    ids: Ids
    cue: str
    renderer: Renderer
    asked: tuple[list[Message], Sequence[Tool]]

    def spellings(self) -> Iterator[str]:
        """Yield how a history that keeps it may show it: as sampled, or in the template's way."""
        yield self.renderer.decode(self.ids)
        if reasoning_of(self.message) in self._written.replace(BREAK, ""):
            yield self._written

    @cached_property
    def _written(self) -> str:
        return self.renderer.written(self.message, *self.asked)


class Transcript:
    """Each context is the template's, but with the sampled ids wherever it keeps a past reply.

    So spaces and key orders stay the model's own. Where the template rewrites a reply, as when it
    drops old reasoning, the context follows it, and no longer extends the last one.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._replies: dict[int, _Reply] = {}
        self._asked: tuple[list[Message], Sequence[Tool]] = [], ()
        self._last: _Reply | None = None
        self._ids: Ids = ()
        self._is_recalled = False
        self.prompt = ""

    def context(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Ids:
        """Return the ids from which the next reply is to be sampled."""
        if self._is_recalled:
            self.prompt, self._is_recalled = self._renderer.render(*self._asked), False
        text = self._renderer.render(messages, tools)
        for known, ids in self._known():
            if known and text.startswith(known):
                self._ids = ids + self._renderer.encode(text[len(known) :])
                break
        else:
            replies = (self._replies.get(id(message)) for message in messages)
            self._ids = self._rebuild(text, [reply for reply in replies if reply])
        self.prompt, self._asked, self._last = text, (list(messages), tools), None
        return self._ids

    def recall(self, messages: Sequence[Message], tools: Sequence[Tool], ids: Ids) -> None:
        """Stand where `context` once stood, given the ids that it returned then.

        Only the last of many recalled prompts is needed whole, so for now its end will do.
        """
        self.prompt, self._ids = self._renderer.decode(ids[-4 * _CUE :]), ids
        self._is_recalled = True
        self._asked, self._last = (list(messages), tools), None

    def add_reply(self, message: Message, ids: Ids) -> None:
        """Note the ids behind `message`, less the end of the turn, which the template adds."""
        self._last = _Reply(message, ids, self.prompt[-_CUE:], self._renderer, self._asked)
        self._replies[id(message)] = self._last

    def _known(self) -> Iterator[tuple[str, Ids]]:
        """Yield the texts that the next prompt may begin with, each with its ids."""
        if not self._last:
            yield self.prompt, self._ids
            return
        for spelling in self._last.spellings():
            yield self.prompt + spelling, self._ids + self._last.ids

    def _rebuild(self, text: str, replies: Sequence[_Reply]) -> Ids:
        """Encode a history that was rewritten, with the sampled ids of each reply still in it."""
        ids: Ids = ()
        done = 0
        for reply in replies:
            for spelling in filter(None, reply.spellings()):
                if (found := text.find(reply.cue + spelling, done)) >= 0:
                    start = found + len(reply.cue)
                    ids += self._renderer.encode(text[done:start], start=not done) + reply.ids
                    done = start + len(spelling)
                    break
        return ids + self._renderer.encode(text[done:], start=not done)
