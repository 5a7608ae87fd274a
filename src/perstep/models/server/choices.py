"""Choices on a server that cannot enforce them: offering them, and reading the answer."""

import math
from collections.abc import Sequence

from perstep.core.episode import Message
from perstep.core.steps import strip_reasoning, with_advice
from perstep.models.server.wire import Entry

_TRIM = " \t\r\n\"'`*_.,:;!()[]"


def offered(messages: Sequence[Message], choices: Sequence[str]) -> list[Message]:
    """Return the messages with the choices listed at the end."""
    note = "\n".join(["Reply with exactly one of these, and nothing else:", *choices])
    return with_advice(messages, note)


def room_for(choices: Sequence[str]) -> int:
    """Return tokens enough for any choice and the end of the turn, however it is spelled."""
    return max((len(choice.encode()) + 1 for choice in choices), default=0)


def chosen(reply: str, choices: Sequence[str]) -> str | None:
    """Return the choice that a reply is, or that its first or last line is. Never guess.

    Case, quotes and closing punctuation do not count, unless they set two choices apart.
    """
    text = strip_reasoning(reply).strip()
    lines = text.splitlines() or [""]
    for candidates in ([reply], [text], [lines[0], lines[-1]]):
        for same in (str, _plain):
            found = {c for c in choices for said in candidates if same(c) == same(said) != ""}
            if found:
                return found.pop() if len(found) == 1 else None
    return "" if "" in choices and not text else None


def odds(entries: Sequence[Entry], choices: Sequence[str]) -> list[float] | None:
    """Return each choice's share of the probability of starting the reply with one.

    Along the sampled tokens, each alternative gives its mass to the one choice that it spells, or
    else begins. The sampled path counts only if it spells a choice. None if no mass is found.
    """
    names = [_plain(choice) for choice in choices]
    mass = [0.0] * len(choices)
    text, chance = "", 1.0
    for entry in entries:
        alternatives = {c.token: 0.0 for c in entry.top_logprobs or ()}
        for candidate in entry.top_logprobs or ():
            alternatives[candidate.token] += _probability(candidate.logprob)
        for token, probability in alternatives.items():
            if token != entry.token and (index := _meant(text + token, names)) is not None:
                mass[index] += chance * probability
        if not any(name.startswith(_plain(text + entry.token)) for name in names):
            chance *= _probability(entry.logprob) * (not entry.token[:1].isalnum())
            break
        text, chance = text + entry.token, chance * _probability(entry.logprob)
        if [name for name in names if name.startswith(_plain(text))] == [_plain(text)]:
            break
    if _plain(text) in names:
        mass[names.index(_plain(text))] += chance
    return [part / total for part in mass] if (total := sum(mass)) else None


def _meant(text: str, names: list[str]) -> int | None:
    if (start := _plain(text)) in names:
        return names.index(start)
    begun = [index for index, name in enumerate(names) if name.startswith(start)]
    return begun[0] if len(begun) == 1 and len(start) > 1 else None


def _plain(text: str) -> str:
    return text.strip(_TRIM).casefold()


def _probability(logprob: float | None) -> float:
    return math.exp(min(logprob, 0)) if logprob is not None and math.isfinite(logprob) else 0.0
