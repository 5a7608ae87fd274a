"""A judge of long texts, which keeps a memory of the facts that their parts have stated."""

import asyncio
from functools import cache

from pydantic import BaseModel

from perstep import Episode
from perstep.core import prompt_text
from perstep.judges import (
    FAULT,
    Block,
    Found,
    JudgeClient,
    Prose,
    abridged,
    joined,
    undecided,
    verdict,
    with_client,
)


class _Reading(BaseModel):
    contradiction: Prose
    facts: list[Prose] = []


@with_client
async def facts(episodes: list[Episode], client: JudgeClient) -> list[Found]:
    """Score -1 each step that contradicts the task, or the facts noted from the steps before it.

    Only those notes are shown of the earlier steps, so a text of any length can be checked.
    """
    question = client.question(
        prompt_text("long_form_dpo.question"), prompt_text("long_form_dpo.form")
    )

    @cache  # branches share their first steps
    def reading(record: str) -> asyncio.Task[list[_Reading]]:
        return asyncio.create_task(client.answers(f"{record}\n{question}", _Reading))

    async def judge(episode: Episode) -> list[Found]:
        head, room = client.head(episode, client.room(question))
        known, found = list[str](), list[Found]()
        for place, step in enumerate(episode.steps):
            whole = [Block("facts", "\n".join(known)), Block("passage", step.text)]
            if (shown := abridged(whole, room, client.chat.count)) != whole:
                client.note("had facts or a step shortened to fit the context", episode)
            read = await reading(head + joined(shown))
            known += read[-1].facts if read else ()
            if place >= episode.shared and not read:
                found.append((step, undecided()))
            elif place >= episode.shared and (clash := read[-1].contradiction):
                found.append((step, verdict(FAULT, clash, cause="contradiction")))
        return found

    return await client.over(episodes, judge)
