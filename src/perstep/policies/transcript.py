"""One episode's conversation as ids. What the model wrote is never encoded again."""

from collections.abc import Sequence
from typing import NamedTuple

from perstep.engine.tree import Ids
from perstep.episode import Message, Tool
from perstep.policies.template import Template

_CUE = 8  # characters before a reply that mark its place in a prompt


class _Reply(NamedTuple):
    message: Message  # held so that its `id` stays its own
    cue: str
    text: str
    ids: Ids


class Transcript:
    """The text of each context is the template's, and the ids of past replies are the model's."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._replies: dict[int, _Reply] = {}
        self._text = ""
        self._ids: Ids = ()

    def context(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Ids:
        """Return the ids from which the next reply is to be sampled."""
        text = self._render(messages, tools)
        if self._text and text.startswith(self._text):
            self._ids += self._template.encode(text[len(self._text) :])
        else:
            replies = (self._replies.get(id(message)) for message in messages)
            self._ids = self._rebuild(text, [reply for reply in replies if reply])
        self._text = text
        return self._ids

    def recall(self, messages: Sequence[Message], tools: Sequence[Tool], ids: Ids) -> None:
        """Stand where `context` once stood, given the ids that it returned then."""
        self._text, self._ids = self._render(messages, tools), ids

    def add_reply(self, message: Message, ids: Ids) -> None:
        """Note the ids behind `message`, less the end of the turn, which the template adds."""
        text = self._template.decode(ids)
        self._replies[id(message)] = _Reply(message, self._text[-_CUE:], text, ids)
        self._text += text
        self._ids += ids

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        as_written = [
            {"role": "assistant", "content": reply.text}
            if (reply := self._replies.get(id(message)))
            else message
            for message in messages
        ]
        return self._template.render(as_written, tools)

    def _rebuild(self, text: str, replies: Sequence[_Reply]) -> Ids:
        """Encode a history that was rewritten, with the sampled ids of each reply still in it."""
        ids: Ids = ()
        done = 0
        for reply in replies:
            if (found := text.find(reply.cue + reply.text, done)) >= 0:
                start = found + len(reply.cue)
                ids += self._template.encode(text[done:start], start=not done) + reply.ids
                done = start + len(reply.text)
        return ids + self._template.encode(text[done:], start=not done)
