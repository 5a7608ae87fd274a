"""Two ways to show a judge an episode of any length: a window at a time, or with notes."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from perstep.core.episode import Episode
from perstep.core.prompts import prompt_text
from perstep.judges.llm.client import JudgeClient
from perstep.judges.llm.render import Block, course
from perstep.judges.llm.windows import abridged, joined, windows


class Page(NamedTuple):
    """A prompt, and the steps that it asks about, counted from 0."""

    prompt: str
    steps: list[int]


def pages(
    client: JudgeClient,
    episode: Episode,
    question: str,
    *,
    replies: int = 1,
    most_steps: int = sys.maxsize,
    more: Sequence[Block] = (),
) -> list[Page]:
    """Return prompts that between them show all of an episode's own steps, each with the task."""
    head, room = client.head(episode, client.room(question, replies), more)
    blocks, count = list(course(episode)), client.chat.count
    if len(dealt := windows(blocks, room, count)) > 1:
        client.note("were read in several windows", episode)
    found = []
    for window in dealt:
        shown = list(dict.fromkeys(block.step or 0 for block in window))
        own = [step for step in shown if step >= episode.shared]
        record = head + joined(window) + _extent(episode, shown, is_whole=len(dealt) == 1)
        for start in range(0, len(own), most_steps):
            some = own[start : start + most_steps]
            scope = f"Consider steps {some[0] + 1} to {some[-1] + 1}."
            found.append(Page(f"{record}\n{scope} {question}", some))
    return found


async def digest(client: JudgeClient, episode: Episode, room: int, question: str) -> str | None:
    """Return the steps in `room` tokens: whole, or else the model's notes and then the last ones.

    Returns None if the notes could not be had.
    """
    blocks, count = list(course(episode)), client.chat.count
    if count(whole := joined(blocks)) <= room:
        return whole + _unfinished(episode)
    client.note("were too long to read at once, and were judged partly from notes", episode)
    head, left = client.head(
        episode, client.room(prompt_text("long_episodes.take_notes") + question)
    )
    room, notes = min(room, left), ""
    *earlier, last = windows(blocks, room - room // 3, count)
    for window in earlier:
        prompt = (
            f"{head}{notes}{joined(window)}\n{prompt_text('long_episodes.take_notes')}{question}"
        )
        if not (said := await client.prose(prompt)):
            return None
        notes = joined(abridged([Block("notes", said)], room // 3, count))
    return notes + joined(last) + _unfinished(episode)


def up_to(episode: Episode, place: int) -> Episode:
    """Return a copy that ends with the action at `place`, before anything came of it."""
    last = episode.steps[place].model_copy(update={"observation": None})
    return episode.model_copy(update={"steps": [*episode.steps[:place], last]})


def _extent(episode: Episode, shown: Sequence[int], is_whole: bool) -> str:
    part = (
        f"This is a part of the record, from steps {shown[0] + 1} to {shown[-1] + 1} of "
        f"{len(episode.steps)}. Do not fault what the rest might explain.\n"
    )
    return part * (not is_whole) + _unfinished(episode)


def _unfinished(episode: Episode) -> str:
    return "The agent has not finished: do not fault it for that.\n" * (episode.status == "open")
