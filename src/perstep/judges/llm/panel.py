"""Several models criticise an episode, and one more vets each of their points."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, TypeAlias

from pydantic import BeforeValidator, Field

from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.core.prompts import prompt_text
from perstep.core.threads import on_caller
from perstep.judges.finding import FAULT, Found
from perstep.judges.llm.answers import undecided, verdict
from perstep.judges.llm.client import JudgeClient, with_client
from perstep.judges.llm.hindsight import hindsight
from perstep.judges.llm.options import commas
from perstep.judges.llm.render import Block
from perstep.judges.llm.rubric import episode_record
from perstep.judges.llm.stepwise import NO, YES
from perstep.models.loading import open_model
from perstep.models.masking import masking

Panelists: TypeAlias = Annotated[Sequence[Location], BeforeValidator(commas), Field(max_length=16)]


@with_client
async def panel(
    episodes: list[Episode],
    client: JudgeClient,
    *,
    panelists: Panelists = (),
    keep_credentials: bool | None = None,
) -> list[Found]:
    """Fault a step (-1) with those of the panelists' objections that the judge upholds.

    Lan et al. 2024, MultiCritique. A step with none is good (1), if every panelist was heard.
    """
    if not panelists:
        raise InputError("the judge panel needs panelists: the models that criticise, with commas")
    points, unheard = dict[int, list[str]](), set[int]()
    for model in panelists:
        chat = masking(await on_caller(partial(open_model, str(model))), keep_credentials)
        for step, said in await hindsight(episodes, chat, **client.settings):
            if said.score is None:
                unheard.add(id(step))
            elif said.score < 0:
                points.setdefault(id(step), []).append(said.text or "This step is wrong.")

    async def vet(episode: Episode, place: int, step: Step) -> Found:
        raised = list(dict.fromkeys(points.get(id(step), ())))
        shown = [[Block("criticism", point, place)] for point in raised]
        records = [
            await episode_record(client, episode, prompt_text("panel.vet"), after=after)
            for after in shown
        ]
        if None in records:
            return step, undecided()
        chances = await client.chances(
            [f"{record}\n{prompt_text('panel.vet')}" for record in records], YES, NO
        )
        if upheld := [p for p, chance in zip(raised, chances, strict=True) if (chance or 0) > 0.5]:
            return step, verdict(FAULT, "\n".join(upheld), dismissed=len(raised) - len(upheld))
        is_open = None in chances or id(step) in unheard
        return step, undecided() if is_open else verdict(1.0, dismissed=len(raised))

    async def judge(episode: Episode) -> list[Found]:
        return [await vet(episode, *own) for own in enumerate(episode.own_steps, episode.shared)]

    return await client.over(episodes, judge)
