"""Judges that read, for each step, the probability that a model answers yes."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from perstep.core.episode import Episode, Feedback, Message, text_of
from perstep.core.prompts import prompt_text
from perstep.core.steps import LABELS, Names, rating, strip_reasoning
from perstep.judges.finding import Found
from perstep.judges.llm.answers import undecided, verdict
from perstep.judges.llm.client import JudgeClient, judge_messages, with_client
from perstep.judges.llm.precedents import Precedents
from perstep.judges.llm.render import Block, course, opening
from perstep.judges.llm.windows import abridged, joined, windows

YES, NO = "Yes", "No"


@with_client
async def stepwise(
    episodes: list[Episode], client: JudgeClient, *, precedents: Names = ()
) -> list[Found]:
    """Score each step by P(yes) - P(no), from the steps before it and its action alone.

    With `precedents`, like steps that those sources scored in earlier episodes are shown as well.
    """
    bank = Precedents(episodes, precedents)

    async def judge(episode: Episode) -> list[Found]:
        own = range(episode.shared, len(episode.steps))
        return await _ask(client, episode, own, bank, lambda i: bank.like(episode, i, earlier=True))

    return await client.over(episodes, judge)


@with_client
async def stand_in(
    episodes: list[Episode], client: JudgeClient, *, labels: Names = LABELS
) -> list[Found]:
    """Keep people's ratings, and rate the other steps as `stepwise` does, guided by theirs."""
    bank = Precedents(episodes, labels)

    async def judge(episode: Episode) -> list[Found]:
        own = range(episode.shared, len(episode.steps))
        given = {i: score for i in own if (score := rating(episode.steps[i], labels)) is not None}
        kept = [(episode.steps[i], verdict(score, rated=True)) for i, score in given.items()]
        rest = set(own) - given.keys()
        return [*kept, *await _ask(client, episode, rest, bank, lambda i: bank.like(episode, i))]

    return await client.over(episodes, judge)


@with_client
async def critique(episodes: list[Episode], client: JudgeClient) -> list[Found]:
    """Score each step as `stepwise` does, and where the answer is no, ask what to do instead.

    Critics are trained on these very questions.
    """

    async def review(prompts: list[str]) -> Feedback:
        chances = await client.chances(prompts, YES, NO)
        found = _worst(chances)
        if found.score is not None and found.score < 0:
            worst = min(zip(chances, prompts, strict=True))[1]
            said = text_of(await client.reply(why(judge_messages(worst))))
            found.text = strip_reasoning(said).strip() or None
        return found

    async def judge(episode: Episode) -> list[Found]:
        asked = questions(client, episode)
        found = await asyncio.gather(*map(review, asked.values()))
        return [(episode.steps[place], f) for place, f in zip(asked, found, strict=True)]

    return await client.over(episodes, judge)


def questions(client: JudgeClient, episode: Episode) -> dict[int, list[str]]:
    """Return the question on each own step, or one on each part of a step that is too long."""
    question, asked = (
        client.question(prompt_text("stepwise.question"), prompt_text("stepwise.form")),
        defaultdict[int, list[str]](list),
    )
    for place, record in _records(
        client, episode, client.room(question + prompt_text("stepwise.why"))
    ):
        if place >= episode.shared:
            asked[place].append(f"{record}\n{question}")
    return asked


def whole_questions(episode: Episode) -> Iterator[str]:
    """Yield the question on each step as it is put to a model that has room for all of it."""
    record = joined(opening(episode))
    for block in course(episode):
        record += str(block)
        if block.tag == "action":
            yield f"{record}\n{prompt_text('stepwise.question')}\n{prompt_text('stepwise.form')}"


def why(asked: list[Message]) -> list[Message]:
    """Return the conversation in which a critic has said no, and is asked for its advice."""
    return [
        *asked,
        {"role": "assistant", "content": NO},
        {"role": "user", "content": prompt_text("stepwise.why")},
    ]


async def _ask(
    client: JudgeClient,
    episode: Episode,
    steps: Collection[int],
    bank: Precedents,
    examples: Callable[[int], list[Block]],
) -> list[Found]:
    question = client.question(prompt_text("stepwise.question"), prompt_text("stepwise.form"))
    room = client.room(question, replies=0)
    spare = room // 4 if bank else 0
    asked = [(i, record) for i, record in _records(client, episode, room - spare) if i in steps]
    prompts = [
        f"{record}{joined(abridged(examples(i), spare, client.chat.count))}\n{question}"
        for i, record in asked
    ]
    chances = defaultdict[int, list[float | None]](list)
    for (i, _), chance in zip(asked, await client.chances(prompts, YES, NO), strict=True):
        chances[i].append(chance)
    return [(episode.steps[i], _worst(own)) for i, own in chances.items()]


def _worst(chances: list[float | None]) -> Feedback:
    """An action that is read in parts is as good as its worst."""
    known = [chance for chance in chances if chance is not None]
    return verdict(2 * min(known) - 1) if known == chances else undecided()


def _records(client: JudgeClient, episode: Episode, room: int) -> Iterator[tuple[int, str]]:
    """Yield the record up to each action. Each extends the one before, so the two share a prefix.

    When the room is full, the oldest half of the steps is dropped at once, to keep that so.
    """
    record, room = client.head(episode, room)
    head, blocks, count = record, list(course(episode)), client.chat.count
    halves = windows(blocks, room, count)
    if len(halves) > 1:
        halves = windows(blocks, room // 2, count)
    for number, half in enumerate(halves):
        if number > 1:
            client.note("were too long for their later steps to be shown the earliest", episode)
            record = f"{head}[Earlier steps are not shown.]\n{joined(halves[number - 1])}"
        for block in half:
            record += str(block)
            if block.tag == "action":
                yield block.step or 0, record
