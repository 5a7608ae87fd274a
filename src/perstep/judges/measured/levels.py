"""A number in each state of an episode, such as how likely the right answer is there.

Recipes that name such judges are read without torch, so `Reader` is imported only when one runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from perstep.core.episode import Episode, Feedback, Step
from perstep.judges.finding import Found

if TYPE_CHECKING:
    from perstep.engine.core import Engine
    from perstep.judges.measured.reader import Reader

LEAD = "The answer is "
UNREAD = "the model cannot read so much, or there is nothing to read"

Levels: TypeAlias = list[float | None]
"""A number before an episode's first step, and after each step."""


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


def steps_without(found: Sequence[tuple[Episode, Levels]]) -> list[Step]:
    """Return the steps whose number is None. A number before the first step is passed over."""
    pairs = (zip(reversed(e.steps), reversed(numbers), strict=False) for e, numbers in found)
    return [step for pair in pairs for step, number in pair if number is None]
