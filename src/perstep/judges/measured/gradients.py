"""Judges that trace a likelihood back to the tokens of each step, by one backward pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, TypeAlias

from perstep.core.console import progress
from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import InputError
from perstep.judges.finding import Found
from perstep.judges.gaps import steps_of, unscored
from perstep.judges.measured.answers import gold_answers, own_answer
from perstep.judges.measured.levels import LEAD, UNREAD, reading

if TYPE_CHECKING:
    from perstep.engine.core import Engine
    from perstep.engine.packing import ScoreRequest
    from perstep.judges.measured.reader import Chain, Reader

QUESTION = "Look back over all that you did above. Was it right? Reply Yes or No."

_Ask: TypeAlias = Callable[[Episode, "Chain"], tuple["ScoreRequest", int]]
"""What to attribute, and how many of the episode's steps its context holds."""


def attribution(
    episodes: list[Episode],
    engine: "Engine",
    *,
    answer_lead: str = LEAD,
    frozen_scorer: bool = False,
) -> Iterator[Found]:
    """The sum over a step's tokens of e . d log p(answer) / de, e being a token's embedding.

    After AttriMem. The answer is the reference's, or else the episode's own. It stands in place of
    the step that ends the episode, which thus contributes 0.
    """

    def ask(episode: Episode, chain: "Chain") -> tuple["ScoreRequest", int]:
        read = len(episode.steps) - (episode.status != "open")
        return reader.answer(chain, chain.states[read], answer_lead, _answer(episode) or ""), read

    with reading(engine, frozen_scorer) as reader:
        found = list(_attributed(list(filter(_answer, episodes)), reader, ask, "attribution"))
    yield from found
    why = "their episodes have no answer, in the reference or of their own"
    yield from unscored(steps_of(e for e in episodes if not _answer(e)), "attribution", why)


def memory_attribution(episodes: list[Episode], engine: "Engine") -> Iterator[Found]:
    """`attribution` for what the last step was shown of the earlier steps' words, such as notes.

    AttriMem. A token that the answer was not written from gets 0. The answer is the reference's, or
    else the last step's own, and then the signs are turned if the episode failed.
    """
    from perstep.engine.attribution import attribute
    from perstep.engine.packing import ScoreRequest
    from perstep.models.rendering.renderer import renderer_of

    renderer, unread = renderer_of(engine), list[Step]()
    with progress("Attributing", len(episodes)) as advance:
        for episode in episodes:
            sampled = [step.tokens for step in episode.steps if step.tokens]
            if sampled and len(sampled) == len(episode.steps):
                (context, own), gold = sampled[-1].keyed(), gold_answers(episode)
                wanted = renderer.encode_words(gold[0]) if gold else ()
                scores = attribute(engine.scorer, ScoreRequest(context, wanted or own))[1]
                sign = -1 if not wanted and episode.success is False else 1
                rows = _carried([tokens.action for tokens in sampled[:-1]], context, scores)
                for step, row in zip(episode.steps, [*rows, [0.0] * len(own)], strict=True):
                    meta = {"by_token": [sign * score for score in row]}
                    yield step, Feedback(source="", score=sign * math.fsum(row), meta=meta)
            else:
                unread += episode.steps
            advance()
    yield from unscored(unread, "memory_attribution", "their episodes lack token ids")


def _carried(
    actions: Sequence[list[int]], context: Sequence[int], scores: Sequence[float]
) -> Iterator[list[float]]:
    """Give each action the scores of its longest run in the context, after the run before it."""
    matcher, start = SequenceMatcher(None, (), context, autojunk=False), 0
    for action in actions:
        matcher.set_seq1(action)
        first, at, size = matcher.find_longest_match(blo=start)
        row = [0.0] * len(action)
        if 2 * size >= len(action):  # a shorter one is chance
            row[first : first + size], start = scores[at : at + size], at + size
        yield row


def verdict_attribution(
    episodes: list[Episode],
    engine: "Engine",
    *,
    verdict_question: str = QUESTION,
    frozen_scorer: bool = False,
) -> Iterator[Found]:
    """`attribution` for log p(Yes), given Yes or No, when the model is asked how the episode went.

    Our reading of Grad2Reward's self-judging. The episode gets p(Yes) as its value.
    """
    from perstep.engine.packing import ScoreRequest

    with reading(engine, frozen_scorer) as reader:
        question = reader.renderer.encode(
            reader.renderer.closing([{"role": "user", "content": verdict_question}])
            + reader.renderer.answer_lead()
        )
        yes, no = (reader.encode(word)[0] for word in ("Yes", "No"))
        if yes == no:
            raise InputError("the model's tokenizer begins Yes and No with the same token")

        def ask(episode: Episode, chain: "Chain") -> tuple[ScoreRequest, int]:
            context = chain.ids[: chain.spans[-1][1]] + question
            return ScoreRequest(context, (yes,), ((yes, no),)), len(episode.steps)

        found = list(_attributed(episodes, reader, ask, "verdict_attribution"))
    yield from found


def _answer(episode: Episode) -> str | None:
    return next(iter(gold_answers(episode)), None) or own_answer(episode)


def _attributed(
    episodes: list[Episode], reader: "Reader", ask: _Ask, judge: str
) -> Iterator[Found]:
    """Each step has its tokens' scores in `meta["by_token"]`, if they are the sampled ones."""
    from perstep.engine.attribution import attribute

    unread: list[Step] = []
    with progress("Attributing", len(episodes)) as advance:
        for episode in episodes:
            chain = reader.chain(episode)
            if not chain or not reader.fits((asked := ask(episode, chain))[0]):
                unread += episode.steps
            else:
                request, read = asked
                logprob, scores = attribute(reader.engine.scorer, request)
                yield episode, Feedback(source=judge, kind="value", score=math.exp(logprob))
                yield from _by_step(episode, chain, scores, read)
            advance()
    yield from unscored(unread, judge, UNREAD)


def _by_step(episode: Episode, chain: "Chain", scores: list[float], read: int) -> Iterator[Found]:
    """A sampled action may end in a stop token, which the chain has as the close of its turn."""
    for place, (step, (start, end)) in enumerate(zip(episode.steps, chain.spans, strict=True)):
        sampled = step.tokens if chain.is_recorded else None
        count = len(sampled.action) if sampled else end - start
        own = scores[start : start + count] if place < read else [0.0] * count
        meta = {"by_token": own} if sampled else {}
        yield step, Feedback(source="", score=math.fsum(own), meta=meta)
