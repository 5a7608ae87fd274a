"""C3PO: learning one sentence of feedback where it applies, and nowhere else."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from pydantic import Field

from perstep import Data, Episode, Feedback, InputError, Model, SFTExample, text_of
from perstep.core import Metrics, excerpt, prompt_seed, prompt_text
from perstep.engine import Engine
from perstep.envs import words
from perstep.judges import Block, JudgeClient
from perstep.models import drafts, openings, wait_for

_Weight: TypeAlias = Annotated[float, Field(ge=0)]
_REQUEST_TOKENS = 256


def scoped(
    episodes: list[Episode],
    engine: Engine,
    chat: Model,
    *,
    rule: Annotated[str, Field(pattern=r"\S")],
    near_nll: _Weight = 0.1,
    outside_nll: _Weight = 0.2,
) -> tuple[Data, Metrics]:
    """Replace the batch by the starting policy's answers to prompts in, near and out of scope.

    The batch's own prompts are sorted by whether the rule applies. For each, one more is written
    inside the scope, and one just outside. Answers in scope get the rule as a comment, for
    `rewrite`. The others are imitated, with weights that make the mean over examples
    near_nll NLL(near) + outside_nll NLL(outside).
    """
    client = JudgeClient(chat, "scoped", judge_tokens=_REQUEST_TOKENS)
    given = openings(episodes)
    chances = wait_for(
        client.each(
            lambda p: client.chances([_ask(rule, p, prompt_text("c3po.applies"))], "Yes", "No"),
            given,
        )
    )
    known = [(p, yes) for p, [yes] in zip(given, chances, strict=True) if yes is not None]
    written = _written(client, rule, given, prompt_text("c3po.inside"))
    scopes = {
        "inside": written + [prompt for prompt, yes in known if yes > 0.5],
        "near": _written(client, rule, written, prompt_text("c3po.near")),
        "outside": [prompt for prompt, yes in known if yes <= 0.5],
    }
    client.report(given, [])
    if given and not written:
        raise InputError("the judge model wrote no prompt for the rule: try another judge_model")
    inside, near, outside = (list(filter(None, drafts(engine, own))) for own in scopes.values())
    for draft in inside:
        draft.steps[0].feedback = [Feedback(source="rule", text=rule)]
    anchors = [
        SFTExample(excerpt(draft), weight * (len(near) + len(outside)) / len(own))
        for own, weight in ((near, near_nll), (outside, outside_nll))
        for draft in own
    ]
    counts = {"inside": len(inside), "near": len(near), "outside": len(outside)}
    return Data(inside, anchors), counts | {"unsorted": float(len(given) - len(known))}


def _written(
    client: JudgeClient, rule: str, prompts: Sequence[Episode], question: str
) -> list[Episode]:
    """Return the prompts, each with a new request in the place of its last message."""

    async def write(prompt: Episode) -> Episode | None:
        asked = [{"role": "user", "content": _ask(rule, prompt, question)}]
        if not (request := words(await client.reply(asked, prompt_seed(prompt)) or {})):
            return None
        messages = [*prompt.messages[:-1], {"role": "user", "content": request}]
        return prompt.model_copy(update={"messages": messages, "id": None})

    return list(filter(None, wait_for(client.each(write, prompts))))


def _ask(rule: str, prompt: Episode, question: str) -> str:
    request = Block("request", text_of(prompt.messages[-1]))
    return f"A user gave an assistant a rule.\n{Block('rule', rule)}{request}\n{question}"
