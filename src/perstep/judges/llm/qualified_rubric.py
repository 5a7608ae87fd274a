"""A rubric that is itself graded and rewritten before it is used."""

from collections.abc import Sequence
from copy import copy
from typing import Annotated
from weakref import WeakKeyDictionary

from pydantic import BaseModel, Field

from perstep.core.episode import Episode, Step
from perstep.core.errors import log
from perstep.core.prompts import prompt_text
from perstep.judges.finding import Found
from perstep.judges.llm.answers import Number, Prose
from perstep.judges.llm.client import JudgeClient, with_client
from perstep.judges.llm.criteria import Criteria, Criterion, criteria_for, numbered
from perstep.judges.llm.render import Block
from perstep.judges.llm.rubric import USUAL, grade
from perstep.models.base import Model
from perstep.models.usage import is_dry_run

OF_RUBRICS = (
    Criterion(name="observable", text="Each criterion can be checked from the work alone."),
    Criterion(name="single", text="Each asks one thing, and no two ask the same."),
    Criterion(name="clear", text="Two graders would agree on whether each is met."),
)
_TASK = {"role": "user", "content": "Write a rubric by which an agent's work can be graded."}

_Rubric = tuple[Criterion, ...]
_known = WeakKeyDictionary[Model, dict[tuple[_Rubric, int], _Rubric]]()  # a search asks many times


class _Wording(BaseModel):
    criterion: Number
    text: Prose


@with_client
async def qualified_rubric(
    episodes: list[Episode],
    client: JudgeClient,
    *,
    criteria: Criteria = (),
    rubric_rounds: Annotated[int, Field(ge=1)] = 2,
) -> list[Found]:
    """Grade as `rubric` does, once the criteria have been revised by a rubric of rubrics. iRULER.

    The wording that was used is in the verdict's `meta["rubric"]`.
    """
    of = criteria_for(episodes, criteria, USUAL)
    known = {} if is_dry_run() else _known.setdefault(client.chat, {})
    needed = dict.fromkeys((tuple(own), rubric_rounds) for own in of.values())
    new = [given for given in needed if given not in known]
    reviewer = copy(client)  # it shares the counts of what was lost
    reviewer.judge_prompt = None  # that is a question about an agent, and not about a rubric
    known |= zip(
        new, await client.each(lambda given: _qualified(reviewer, *given), new), strict=True
    )

    async def judge(episode: Episode) -> list[Found]:
        own = known[tuple(of[id(episode)]), rubric_rounds]
        found = await grade(client, episode, own)
        found[0][1].meta["rubric"] = [criterion.text for criterion in own]
        return found

    return await client.over(episodes, judge)


async def _qualified(client: JudgeClient, criteria: Sequence[Criterion], rounds: int) -> _Rubric:
    for _ in range(rounds):
        work = Episode(messages=[_TASK], steps=[Step(action=numbered(criteria))])
        review = (await grade(client, work, OF_RUBRICS))[0][1]
        if review.score is None and not is_dry_run():
            log.warning("%s: a rubric got no review, and is used as it stands.", client.name)
        if review.score is None or review.score >= 1:
            break
        shown = f"{Block('rubric', numbered(criteria))}{Block('review', review.text or '')}"
        new = {
            a.criterion: a.text
            for a in await client.answers(shown + prompt_text("qualified_rubric.rewrite"), _Wording)
        }
        criteria = [
            old.model_copy(update={"text": new.get(number) or old.text})
            for number, old in enumerate(criteria, 1)
        ]
    return tuple(criteria)
