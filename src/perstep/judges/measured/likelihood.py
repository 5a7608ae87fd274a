"""Judges that read likelihoods: of the right answer, of a user's reply, and of the step itself.

Recipes that name them are read without torch, so `Reader` is imported only when one runs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice, pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from perstep.episode import Episode, Feedback, Step
from perstep.judges.finding import Found
from perstep.judges.gaps import steps_of, unscored
from perstep.judges.measured.answers import NO_GOLD, gold_answers

if TYPE_CHECKING:
    from perstep.engine.core import Engine
    from perstep.judges.measured.reader import Reader

LEAD = "The answer is "
UNREAD = "the model cannot read so much, or there is nothing to read"
APPROVING = (
    "Thanks, that is just what I needed.",
    "That makes sense, thank you.",
    "Great, that is correct.",
    "Perfect, that helps a lot.",
)
COMPLAINING = (
    "No, that is not what I asked for.",
    "That makes no sense to me.",
    "That is wrong, please try again.",
    "Sorry, that does not help at all.",
)

Levels: TypeAlias = list[float | None]
"""A number before an episode's first step, and after each step."""

_Replies: TypeAlias = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=1)
]


def answer_logprob(
    episodes: list[Episode],
    engine: "Engine",
    *,
    answer_lead: str = LEAD,
    frozen_scorer: bool = False,
) -> Iterator[Found]:
    """Phi = log sum_a exp(L_a), L_a being the mean token log-prob of the gold answer a.

    TIPS's potential. It is a value: on the episode at the start, and on a step after its
    observation.
    """
    with reading(engine, frozen_scorer) as reader:
        found = list(_gold_levels(episodes, reader, answer_lead))
    for episode, levels in found:
        yield from values(episode, levels)
    yield from _gaps("answer_logprob", episodes, found)


def info_gain(
    episodes: list[Episode],
    engine: "Engine",
    *,
    gain_in: Literal["probability", "logprob"] = "probability",
    answer_lead: str = LEAD,
    frozen_scorer: bool = False,
) -> Iterator[Found]:
    """g_t = exp(Phi_t) - exp(Phi_(t-1)), or Phi_t - Phi_(t-1), for `answer_logprob`'s Phi.

    IGPO. The step that ends an episode gains nothing: it has the outcome.
    """
    scale = math.exp if gain_in == "probability" else float
    with reading(engine, frozen_scorer) as reader:
        levelled = _gold_levels(episodes, reader, answer_lead)
        found = [(episode, _gains(episode, levels, scale)) for episode, levels in levelled]
    for episode, gains in found:
        for step, gain in zip(episode.steps, gains, strict=True):
            if gain is not None:
                yield step, Feedback(source="info_gain", score=gain)
    yield from _gaps("info_gain", episodes, found)


def follow_up(
    episodes: list[Episode],
    engine: "Engine",
    *,
    approving: _Replies = APPROVING,
    complaining: _Replies = COMPLAINING,
    frozen_scorer: bool = False,
) -> Iterator[Found]:
    """r = the mean L of approving replies to the action - the mean L of complaining ones.

    Our reading of FLR, with L a reply's mean token log-prob. What the user did say is not read.
    """
    with reading(engine, frozen_scorer) as reader:
        rows = [row for e in episodes for row in reader.replies(e, (*approving, *complaining))]
        scored = list(zip(steps_of(episodes), reader.scores(rows, "Follow-ups"), strict=True))
    for step, scores in scored:
        if scores:
            means = [score.logprob for score in scores]
            lead = fmean(means[: len(approving)]) - fmean(means[len(approving) :])
            yield step, Feedback(source="follow_up", score=lead)
    yield from unscored((step for step, scores in scored if not scores), "follow_up", UNREAD)


def confidence(
    episodes: list[Episode],
    engine: "Engine",
    *,
    confidence_in: Literal["logprob", "entropy"] = "logprob",
    frozen_scorer: bool = False,
) -> Iterator[Found]:
    """The mean log-prob of the step's own tokens, or minus their mean entropy. 0 is certainty."""
    with reading(engine, frozen_scorer) as reader:
        rows = [row for episode in episodes for row in reader.actions(episode)]
        scored = list(zip(steps_of(episodes), reader.scores(rows, "Confidence"), strict=True))
    for step, scores in scored:
        for own in scores or ():
            sure = own.logprob if confidence_in == "logprob" else -own.entropy
            yield step, Feedback(source="confidence", score=sure, meta=own._asdict())
    yield from unscored((step for step, scores in scored if not scores), "confidence", UNREAD)


@contextmanager
def reading(engine: "Engine", frozen: bool) -> Iterator["Reader"]:
    """Read with the model as it is, or if `frozen` as it was before training."""
    from perstep.judges.measured.reader import Reader

    with engine.at_start() if frozen else nullcontext():
        yield Reader(engine)


def answer_levels(
    asked: Sequence[tuple[Episode, list[str]]], reader: "Reader", lead: str, *, observed: bool
) -> Iterator[Levels]:
    """Yield log sum_a exp(L_a) along each episode: after each observation, or else before it."""
    rows = []
    for episode, answers in asked:
        if chain := reader.chain(episode):
            ends = chain.states if observed else [chain.states[0], *(e for _, e in chain.spans)]
            rows += [[reader.answer(chain, end, lead, a) for a in answers] for end in ends]
        else:
            rows += [[] for _ in range(len(episode.steps) + 1)]
    levels = (
        float(np.logaddexp.reduce([score.logprob for score in scores])) if scores else None
        for scores in reader.scores(rows, "Answers")
    )
    for episode, _ in asked:
        yield list(islice(levels, len(episode.steps) + 1))


def values(episode: Episode, levels: Levels, **meta: Any) -> Iterator[Found]:
    """Yield the levels that are known, as values. `meta` goes with the one on the episode."""
    subjects: list[Episode | Step] = [episode, *episode.steps]
    for subject, level in zip(subjects, levels, strict=True):
        if level is not None:
            notes = meta if subject is episode else {}
            yield subject, Feedback(source="", kind="value", score=level, meta=notes)


def unknown(found: Sequence[tuple[Episode, Levels]]) -> list[Step]:
    """Return the steps whose number is None. A number before the first step is passed over."""
    pairs = (zip(reversed(e.steps), reversed(numbers), strict=False) for e, numbers in found)
    return [step for pair in pairs for step, number in pair if number is None]


def _gold_levels(
    episodes: list[Episode], reader: "Reader", lead: str
) -> Iterator[tuple[Episode, Levels]]:
    asked = [(episode, answers) for episode in episodes if (answers := gold_answers(episode))]
    return zip(
        (e for e, _ in asked), answer_levels(asked, reader, lead, observed=True), strict=True
    )


def _gains(episode: Episode, levels: Levels, scale: Callable[[float], float]) -> Levels:
    gains = [None if a is None or b is None else scale(b) - scale(a) for a, b in pairwise(levels)]
    return gains if episode.status == "open" or not gains else [*gains[:-1], 0.0]


def _gaps(
    judge: str, episodes: list[Episode], found: Sequence[tuple[Episode, Levels]]
) -> Iterator[Found]:
    yield from unscored(steps_of(e for e in episodes if not gold_answers(e)), judge, NO_GOLD)
    yield from unscored(unknown(found), judge, UNREAD)
