"""An LLM judge from a question, a schema for the answer, and a function that scores an answer."""

import inspect
import json
from collections.abc import Callable
from functools import update_wrapper
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from perstep.core.episode import Episode, Feedback
from perstep.core.errors import InputError
from perstep.core.protocols import Part, Verdict
from perstep.core.steps import own_places
from perstep.judges.feedback import as_feedback
from perstep.judges.finding import Found
from perstep.judges.llm.answers import undecided
from perstep.judges.llm.client import JudgeClient, with_client
from perstep.judges.llm.long_episodes import up_to
from perstep.judges.llm.options import text_or_file
from perstep.judges.llm.rubric import episode_record
from perstep.models.concurrent import gather_or_cancel

_FORM = "End with one line of JSON that fits this schema: "


def llm_judge(
    template: str | Path, schema: type[BaseModel], *, unit: Literal["step", "episode"] = "step"
) -> Callable[[Callable[..., Verdict | None]], Part]:
    """Make a judge of a function from a model's parsed answer to a verdict.

    The model reads the episode, up to the action of the step in question, and then the template.
    A reply that does not fit the schema leaves the verdict missing. The function's keyword
    arguments are settings, beside those that every LLM judge has.

    Args:
        template: The question, or a file that holds it. `{step}` stands for the step's number.
        schema: A pydantic model of the answer.
        unit: Whether each step is judged, or each whole episode.
    """
    if unit not in ("step", "episode"):
        raise InputError(f"an LLM judge's unit is 'step' or 'episode', not {unit!r}")
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise InputError(f"an LLM judge's schema must be a pydantic model, not {schema!r:.60}")
    question = text_or_file(template)
    form = _FORM + json.dumps(schema.model_json_schema(), ensure_ascii=False)

    def decorate(score: Callable[..., Verdict | None]) -> Part:
        async def judge(episodes: list[Episode], client: JudgeClient, **own: Any) -> list[Found]:
            async def ask(shown: Episode) -> Feedback:
                asked = client.question(question, form).replace("{step}", str(len(shown.steps)))
                record = await episode_record(client, shown, asked)
                answers = await client.answers(f"{record}\n{asked}", schema) if record else []
                return (
                    as_feedback(score(answers[-1], **own), client.name) if answers else undecided()
                )

            async def judge_one(episode: Episode) -> list[Found]:
                if unit == "episode":
                    return [(episode, await ask(episode))]
                found = await gather_or_cancel(ask(up_to(episode, n)) for n in own_places(episode))
                return list(zip(episode.own_steps, found, strict=True))

            return await client.over(episodes, judge_one)

        episodes, client, _ = inspect.signature(judge).parameters.values()
        _, *settings = inspect.signature(score, eval_str=True).parameters.values()
        update_wrapper(judge, score)
        keywords = (setting.replace(kind=setting.KEYWORD_ONLY) for setting in settings)
        vars(judge)["__signature__"] = inspect.Signature([episodes, client, *keywords])
        return with_client(judge)

    return decorate
