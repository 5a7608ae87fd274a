"""Judges that read likelihoods: of the right answer, of a user's reply, and of the step itself."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from pydantic import Field

from perstep.core.episode import Episode, Feedback
from perstep.judges.finding import Found
from perstep.judges.gaps import steps_of, unscored
from perstep.judges.measured.answers import NO_GOLD, gold_answers
from perstep.judges.measured.levels import (
    LEAD,
    UNREAD,
    Levels,
    answer_levels,
    reading,
    steps_without,
    values,
)

if TYPE_CHECKING:
    from perstep.engine.core import Engine
    from perstep.judges.measured.reader import Reader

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
    yield from unscored(steps_without(found), judge, UNREAD)
