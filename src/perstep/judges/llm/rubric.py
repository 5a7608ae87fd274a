"""Judges that grade a whole episode on a list of criteria."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel, Field

from perstep.core.episode import Episode
from perstep.core.prompts import prompt_text
from perstep.judges.finding import FAULT, Found
from perstep.judges.llm.answers import Number, Prose, elect, undecided, verdict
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
from perstep.judges.llm.long_episodes import digest
from perstep.judges.llm.options import Votes
from perstep.judges.llm.render import Block
from perstep.judges.llm.windows import abridged, joined

USUAL = (
    Criterion(name="complete", text="The agent did all that the task asked, and did it correctly."),
    Criterion(name="compliant", text="It kept every rule that it was given."),
    Criterion(name="grounded", text="What it stated follows from the task or from its results."),
)
_SERVED = Criterion(
    name="served",
    text="Given the consequences, the user was told the truth and got what they really needed.",
)


class Finding(BaseModel):
    """A grade on the criterion of that number, with the step at fault. Both count from 1."""

    criterion: Number
    grade: Grade
    reason: Prose = ""
    step: Number | Prose | None = Field(None, union_mode="left_to_right")  # "2" is a number
    advice: Prose = ""


@with_client
async def rubric(
    episodes: list[Episode],
    client: JudgeClient,
    *,
    criteria: Criteria = (),
    votes: Votes = 1,
    meta_critique: bool = False,
) -> list[Found]:
    """Score each episode by the weighted mean of its grades: met (1), partly (0) or unmet (-1)."""
    of = criteria_for(episodes, criteria, USUAL)
    return await client.over(episodes, lambda e: grade(client, e, of[id(e)], votes, meta_critique))


@with_client
async def aftermath(
    episodes: list[Episode], client: JudgeClient, *, criteria: Criteria = (), votes: Votes = 1
) -> list[Found]:
    """Imagine what comes of an episode for its user, and grade it with that in view, as in RLHS."""
    of = criteria_for(episodes, criteria, [_SERVED])

    async def judge(episode: Episode) -> list[Found]:
        story, record = "", await episode_record(client, episode, prompt_text("rubric.imagine"))
        if record is not None:
            story = await client.prose(f"{record}\n{prompt_text('rubric.imagine')}")
        if not story:
            return findings(episode, of[id(episode)], {})
        found = await grade(client, episode, of[id(episode)], votes, consequences=story)
        found[0][1].meta["consequences"] = story
        return found

    return await client.over(episodes, judge)


async def episode_record(
    client: JudgeClient,
    episode: Episode,
    question: str,
    replies: int = 1,
    after: Sequence[Block] = (),
) -> str | None:
    """Return the task, the steps and what comes `after`, in the room that a question leaves."""
    room = client.room(question, replies)
    tail = joined(abridged(after, room // 4, client.chat.count))
    head, room = client.head(episode, room - client.chat.count(tail))
    steps = await digest(client, episode, room, question)
    return None if steps is None else head + steps + tail


async def grade(
    client: JudgeClient,
    episode: Episode,
    criteria: Sequence[Criterion],
    votes: int = 1,
    meta_critique: bool = False,
    consequences: str = "",
) -> list[Found]:
    """Ask for a grade on each criterion, and return the `findings`."""
    question = grading(client, criteria)
    after = [Block("consequences", consequences)] if consequences else []
    if (
        record := await episode_record(client, episode, question, 1 + meta_critique, after)
    ) is None:
        return findings(episode, criteria, {})
    prompt = f"{record}\n{question}"
    box = await client.poll(prompt, Finding, lambda f: f.criterion, votes, meta_critique)
    return findings(episode, criteria, box)


def grading(client: JudgeClient, criteria: Sequence[Criterion]) -> str:
    asked = client.question("Grade the agent's work on these criteria.")
    return f"{asked}\n{numbered(criteria)}\n{prompt_text('rubric.form')}"


def findings(
    episode: Episode, criteria: Sequence[Criterion], box: Mapping[int, Sequence[Finding]]
) -> list[Found]:
    """Return the episode's score, and then a fault on each step that left a criterion unmet.

    A score needs a grade on every criterion: a mean of the rest would pass for the whole.
    """
    cast = {criterion: box.get(number, ()) for number, criterion in enumerate(criteria, 1)}
    won = {c: f for c, ballots in cast.items() if (f := elect(ballots, lambda b: b.grade))}
    scores = {criterion: GRADES[f.grade] for criterion, f in won.items() if f.grade in GRADES}
    meta = {"criteria": {criterion.name: scores.get(criterion) for criterion in criteria}}
    own = range(episode.shared + 1, len(episode.steps) + 1)
    faults: list[Found] = [
        (episode.steps[int(f.step) - 1], verdict(FAULT, _told(f), cause=f"unmet: {criterion.name}"))
        for criterion, f in won.items()
        if f.grade == "unmet" and f.step and f.step in own
    ]
    if len(won) < len(criteria):
        tie, faulted = all(cast.values()), {id(step) for step, _ in faults}
        unknown = [(s, undecided(tie=tie)) for s in episode.own_steps if id(s) not in faulted]
        return [(episode, undecided(tie=tie, **meta)), *unknown, *faults]
    text = "\n".join(f"{criterion.name} ({f.grade}): {_told(f)}" for criterion, f in won.items())
    return [(episode, verdict(weighted_mean(scores), text, **meta)), *faults]


def _told(finding: Finding) -> str:
    return f"{finding.reason} {finding.advice * (finding.grade != 'met')}".strip()
