"""An LLM judge from a question, a schema for the answer, and a function that scores an answer."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import update_wrapper
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from perstep.core.episode import Episode, Feedback
from perstep.core.errors import InputError
from perstep.core.prompts import prompt_text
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

_PLACEHOLDERS = {
    "string": "TEXT",
    "integer": "WHOLE NUMBER",
    "number": "NUMBER",
    "boolean": "true or false",
    "null": "null",
}
_LIMITS = (("from", "minimum"), ("up to", "maximum"))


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
    whole = schema.model_json_schema()
    shape = _shape(whole, whole.get("$defs", {}))

    def decorate(score: Callable[..., Verdict | None]) -> Part:
        async def judge(episodes: list[Episode], client: JudgeClient, **own: Any) -> list[Found]:
            async def ask(shown: Episode) -> Feedback:
                form = f"{prompt_text('judge.form')} {shape}"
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


def _shape(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> str:
    """Write a schema as an answer with placeholders. Shown the schema itself, a model copies it."""
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        others = {key: value for key, value in definitions.items() if key != name}  # it may recur
        return _shape(definitions[name], others) if name in definitions else "{...}"
    if "properties" in schema:
        fields = (
            f'"{name}": {_shape(inner, definitions)}'
            + (f" ({inner['description']})" if "description" in inner else "")
            for name, inner in schema["properties"].items()
        )
        return f"{{{', '.join(fields)}}}"
    if "enum" in schema or "const" in schema:
        values = schema.get("enum") or [schema["const"]]
        return " or ".join(json.dumps(value, ensure_ascii=False) for value in values)
    if "anyOf" in schema:
        return " or ".join(_shape(option, definitions) for option in schema["anyOf"])
    if "items" in schema:
        return f"[{_shape(schema['items'], definitions)}, ...]"
    limits = [f"{word} {schema[key]}" for word, key in _LIMITS if key in schema]
    return " ".join([_PLACEHOLDERS.get(schema.get("type", ""), "ANY VALUE"), *limits])
