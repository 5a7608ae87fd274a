"""Steps that were already scored, found by their likeness to a new one."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from perstep.core.episode import Episode, text_of
from perstep.core.steps import Names, rating
from perstep.judges.finding import quote
from perstep.judges.llm.render import Block

MOST_SEARCHED = 1000
OF_EACH_SIGN = 2


class _Case(NamedTuple):
    place: int
    words: frozenset[str]
    is_good: bool
    text: str


class Precedents:
    """The steps of a log that one of the `sources` called good or bad."""

    def __init__(self, episodes: Sequence[Episode], sources: Names) -> None:
        self._places = {id(episode): place for place, episode in enumerate(episodes)}
        self._cases = [
            _Case(place, _words(episode, i), score > 0, _told(episode, i, score))
            for place, episode in enumerate(episodes)
            for i in range(episode.shared, len(episode.steps))
            if (score := rating(episode.steps[i], sources))
        ]

    def __bool__(self) -> bool:
        return bool(self._cases)

    def like(self, episode: Episode, index: int, earlier: bool = False) -> list[Block]:
        """Return the good and the bad cases that share the most words with a step (Jaccard)."""
        words, place = _words(episode, index), self._places[id(episode)]
        cases = [case for case in self._cases if not earlier or case.place < place]
        alike = [case for case in cases[-MOST_SEARCHED:] if case.words & words]
        alike.sort(key=lambda case: -len(case.words & words) / len(case.words | words))
        return [
            Block("precedent", case.text)
            for sign in (True, False)
            for case in [case for case in alike if case.is_good == sign][:OF_EACH_SIGN]
        ]


def _situation(episode: Episode, index: int) -> str:
    return quote(text_of(episode.steps[index - 1].observation if index else episode.messages[-1:]))


def _words(episode: Episode, index: int) -> frozenset[str]:
    text = f"{_situation(episode, index)} {quote(episode.steps[index].text)}"
    return frozenset(re.findall(r"\w+", text.lower()))


def _told(episode: Episode, index: int, score: float) -> str:
    step = episode.steps[index]
    return (
        f"Elsewhere, after: {_situation(episode, index)}\nan agent did: {quote(step.text)}\n"
        f"and got: {quote(text_of(step.observation))}\n"
        f"That was judged {'good' if score > 0 else 'bad'}."
    )
