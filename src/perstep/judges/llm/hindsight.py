"""Judges that score all the steps of an episode in one reply."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel

from perstep.core.episode import Episode, Feedback
from perstep.core.prompts import prompt_text
from perstep.judges.finding import Found
from perstep.judges.llm.answers import Number, Prose, Word, elect, undecided, verdict
from perstep.judges.llm.client import JudgeClient, with_client
from perstep.judges.llm.criteria import (
    GRADES,
    Criteria,
    Criterion,
    Grade,
    criteria_for,
    numbered,
    weighted_mean,
)
from perstep.judges.llm.long_episodes import pages
from perstep.judges.llm.options import Votes

TOKENS_A_STEP = 64

_SCORES = {"good": 1.0, "neutral": 0.0, "bad": -1.0}
_PRINCIPLES = (
    Criterion(name="correct", text="The action is free of errors, and keeps the task's rules."),
    Criterion(name="grounded", text="What it states or uses comes from the task or from results."),
    Criterion(name="useful", text="It brings the task closer to done, and repeats nothing."),
)


class _OfStep(BaseModel):
    step: Number
    reason: Prose = ""


class _Mark(_OfStep):
    verdict: Annotated[Literal["good", "neutral", "bad"], Word]


class _Grades(_OfStep):
    grades: dict[int, Grade]


_Ballot = TypeVar("_Ballot", bound=_OfStep)


@with_client
async def hindsight(
    episodes: list[Episode], client: JudgeClient, *, votes: Votes = 1, meta_critique: bool = False
) -> list[Found]:
    """Call each step good (1), neutral (0) or bad (-1), having read the whole episode once."""
    question = client.question(prompt_text("hindsight.question"), prompt_text("hindsight.form"))

    def decide(ballots: list[_Mark]) -> Feedback:
        if not (won := elect(ballots, lambda ballot: ballot.verdict)):
            return undecided(tie=bool(ballots))
        tally = {"votes": [ballot.verdict for ballot in ballots]} if votes > 1 else {}
        return verdict(_SCORES[won.verdict], won.reason, **tally)

    return await client.over(
        episodes, lambda e: _each_step(client, e, question, _Mark, decide, votes, meta_critique)
    )


@with_client
async def principles(
    episodes: list[Episode],
    client: JudgeClient,
    *,
    criteria: Criteria = (),
    votes: Votes = 1,
    meta_critique: bool = False,
) -> list[Found]:
    """Grade each step on each criterion: met (1), partly (0) or unmet (-1).

    The score is the weighted mean of the grades, but with any unmet it is minus their share of the
    weight, so that no merit makes up for a broken principle.
    """
    of = criteria_for(episodes, criteria, _PRINCIPLES)

    async def judge(episode: Episode) -> list[Found]:
        own = of[id(episode)]
        asked = client.question("Grade each action on these criteria.")
        question = f"{asked}\n{numbered(own)}\n{prompt_text('hindsight.principles_form')}"
        return await _each_step(
            client, episode, question, _Grades, lambda b: _graded(own, b), votes, meta_critique
        )

    return await client.over(episodes, judge)


def _graded(criteria: list[Criterion], ballots: list[_Grades]) -> Feedback:
    cast = {c: [b.grades[n] for b in ballots if n in b.grades] for n, c in enumerate(criteria, 1)}
    won = {criterion: elect(grades, str) for criterion, grades in cast.items()}
    scores = {c: GRADES[grade] for c, grade in won.items() if grade in GRADES}
    meta = {"criteria": {criterion.name: scores.get(criterion) for criterion in criteria}}
    if None in won.values():
        return undecided(tie=all(cast.values()), **meta)
    elected = dict(enumerate(won.values(), 1))
    nearest = max(ballots, key=lambda ballot: len(ballot.grades.items() & elected.items()))
    if unmet := [criterion for criterion, score in scores.items() if score < 0]:
        share = weighted_mean({criterion: criterion in unmet for criterion in scores})
        return verdict(-share, nearest.reason, cause=f"unmet: {unmet[0].name}", **meta)
    return verdict(weighted_mean(scores), nearest.reason, **meta)


async def _each_step(
    client: JudgeClient,
    episode: Episode,
    question: str,
    shape: type[_Ballot],
    decide: Callable[[list[_Ballot]], Feedback],
    votes: int,
    meta_critique: bool,
) -> list[Found]:
    """Poll on every page. A step that spans several gets the worst of its verdicts."""
    most = max(1, client.reply_tokens // TOKENS_A_STEP)
    shown = pages(client, episode, question, replies=1 + meta_critique, most_steps=most)
    boxes = await asyncio.gather(
        *(client.poll(p.prompt, shape, lambda b: b.step - 1, votes, meta_critique) for p in shown)
    )
    verdicts = defaultdict[int, list[Feedback]](list)
    for page, box in zip(shown, boxes, strict=True):
        for step in page.steps:
            verdicts[step].append(decide(box[step]))
    return [(episode.steps[step], min(own, key=_gravity)) for step, own in verdicts.items()]


def _gravity(feedback: Feedback) -> tuple[bool, float]:
    """Rank a fault first, and then a part with no verdict, which might hide one."""
    return (False, 0.0) if feedback.score is None else (feedback.score >= 0, feedback.score)
