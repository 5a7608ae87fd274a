"""Recognising a policy's own replies in a conversation that another program has put together."""

from collections.abc import Sequence
from functools import cache
from itertools import chain

from perstep.core.episode import Message, Step, canonical, content_of
from perstep.core.steps import action_message, calls, reasoning_of


def gist(message: Message) -> str:
    """Return what survives a client's parsing and rewriting of a message."""
    text = content_of(message).strip()
    return canonical([message.get("role"), text, calls(message)])


def as_sampled(messages: Sequence[Message], steps: Sequence[Step]) -> list[Message]:
    """Put each step's own action in the place of its echo, since a policy knows it by identity.

    Both are read from the end, so two replies with one text keep their own tokens. An echo that has
    its reasoning still is first looked for among the replies that reasoned so.
    """
    actions = [action_message(step) for step in steps]
    gist_at, shown = cache(lambda index: gist(actions[index])), list(messages)
    thought_at = cache(lambda index: reasoning_of(actions[index]).strip())
    end = len(actions)
    for place, message in reversed(list(enumerate(messages))):
        if message.get("role") == "assistant":
            echo, thought = gist(message), reasoning_of(message).strip()
            alike = (i for i in reversed(range(end)) if gist_at(i) == echo)
            found = next(alike, None)
            if found is not None and thought:
                exact = (i for i in chain([found], alike) if thought_at(i) == thought)
                found = next(exact, found)
            if found is not None:
                shown[place], end = actions[found], found
    return shown


def news(messages: Sequence[Message]) -> list[Message]:
    """Return what a conversation says after its last reply, instructions aside."""
    replies = [i for i, message in enumerate(messages) if message.get("role") == "assistant"]
    later = messages[replies[-1] + 1 :] if replies else messages
    return [message for message in later if message.get("role") != "system"]
