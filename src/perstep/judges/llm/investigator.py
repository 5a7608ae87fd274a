"""A judge that looks things up with tools before it grades, after Agent-as-a-Judge."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from perstep.core.episode import Episode, Message, text_of
from perstep.core.errors import InputError
from perstep.core.loading import describe
from perstep.core.prompts import prompt_text
from perstep.core.steps import Call, calls
from perstep.envs.functions import Functions
from perstep.envs.hooks import Hook
from perstep.envs.toolbox import RefusalError
from perstep.judges.finding import Found
from perstep.judges.llm.answers import parse
from perstep.judges.llm.client import JudgeClient, judge_messages, with_client
from perstep.judges.llm.criteria import Criteria, criteria_for
from perstep.judges.llm.options import commas
from perstep.judges.llm.render import Block, course
from perstep.judges.llm.rubric import USUAL, Finding, findings, grading
from perstep.judges.llm.windows import abridged, joined

PAGE = 3000
MOST_HITS = 10
_GLIMPSE = 80
_LEAST_RESULT = 50


class Record:
    """The tools that read the episode under judgement."""

    def __init__(self, episode: Episode) -> None:
        self._texts = [""] * len(episode.steps)
        for block in course(episode):
            self._texts[block.step or 0] += f"{block.by or block.tag}: {block.text}\n"

    def read_step(self, step: int, page: int = 1) -> str:
        """Read a step's action and result. Steps and pages count from 1."""
        if not 1 <= step <= len(self._texts):
            raise ValueError(f"the steps are 1 to {len(self._texts)}")
        text = self._texts[step - 1]
        if not 1 <= page <= (pages := -(-len(text) // PAGE)):
            raise ValueError(f"its pages are 1 to {pages}")
        return f"Page {page} of {pages}.\n{text[(page - 1) * PAGE : page * PAGE]}"

    def search_steps(self, text: str) -> str:
        """Find the steps that contain a text, in any case."""
        found = (re.search(re.escape(text), own, re.IGNORECASE) for own in self._texts)
        hits = [
            f"step {number}, page {hit.start() // PAGE + 1}: "
            + hit.string[max(0, hit.start() - _GLIMPSE) : hit.end() + _GLIMPSE]
            for number, hit in enumerate(found, 1)
            if hit
        ]
        return "\n".join([f"Steps found: {len(hits)}.", *hits[:MOST_HITS]])


@with_client
async def investigator(
    episodes: list[Episode],
    client: JudgeClient,
    *,
    criteria: Criteria = (),
    judge_tools: Annotated[Sequence[Hook], BeforeValidator(commas)] = (),
    judge_turns: Annotated[int, Field(ge=1)] = 12,
) -> list[Found]:
    """Grade as `rubric` does, after reading and searching the steps and calling `judge_tools`."""
    of = criteria_for(episodes, criteria, USUAL)
    ours, theirs = Functions([Record]), Functions(commas(judge_tools))
    if clash := ours.schemas.keys() & theirs.schemas.keys():
        raise InputError(f"judge_tools: {min(clash)} is the name of a tool that the judge has")

    async def judge(episode: Episode) -> list[Found]:
        boxes = [ours.blank(), theirs.blank()]
        try:
            for box in boxes:
                await box.open(episode.meta | {"episode": episode}, seed=0, sample=0)
            tools = {name: box for box in boxes for name in box.schemas}
            question = f"{prompt_text('investigator.brief')} {grading(client, of[id(episode)])}"
            said, used = await _inquire(client, episode, question, tools, judge_turns)
        except InputError:
            raise
        except Exception as error:
            client.failed(f"judge_tools raised {describe(error)}")
            said, used = "", []
        finally:
            for box in boxes:
                await box.close()
        found = findings(episode, of[id(episode)], {f.criterion: [f] for f in parse(said, Finding)})
        found[0][1].meta["calls"] = used
        return found

    return await client.over(episodes, judge)


async def _inquire(
    client: JudgeClient, episode: Episode, question: str, tools: Mapping[str, Functions], turns: int
) -> tuple[str, list[str]]:
    """Return the last reply and the tools called. Calls end with the turns or with the room."""
    count, schemas = client.chat.count, [box.schemas[name] for name, box in tools.items()]
    head, room = client.head(
        episode, client.room(f"{question}{schemas}{prompt_text('investigator.enough')}")
    )
    lines = (f"{n}: {' '.join(s.text.split())[:_GLIMPSE]}" for n, s in enumerate(episode.steps, 1))
    outline = joined(abridged([Block("outline", "\n".join(lines))], room // 3, count))
    messages, used = judge_messages(f"{head}{outline}\n{question}"), list[str]()
    room -= count(outline)
    for turn in range(turns + 1):
        if is_last := turn == turns or room < 4 * _LEAST_RESULT:
            client.note("were graded when the judge ran out of turns or of room", episode)
            messages.append({"role": "user", "content": prompt_text("investigator.enough")})
        reply = await client.reply(messages, tools=schemas)
        if not reply or not calls(reply) or is_last:
            break
        messages.append(reply)
        room -= count(text_of(reply))
        for call in calls(reply):
            result = Block("found", await _result(call, tools))
            shown = joined(abridged([result], max(room // 2, _LEAST_RESULT), count))
            messages.append(_answer(call, shown))
            room -= count(shown) + _LEAST_RESULT
            used.append(call.name)
    return text_of(reply), used


async def _result(call: Call, tools: Mapping[str, Functions]) -> str:
    if call.name not in tools:
        return f"Error: the tools are {', '.join(tools)}."
    try:
        return await tools[call.name].run(call.name, call.arguments)
    except RefusalError as error:
        return f"Error: {error}"


def _answer(call: Call, text: str) -> Message:
    return {"role": "tool", "tool_call_id": call.id, "content": text}
