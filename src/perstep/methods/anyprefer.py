"""Anyprefer: a policy and a judge whose prompts are rewritten when their pairs are poor."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from perstep import Data, Episode, Model
from perstep.core import Metrics, prompt_text
from perstep.credit import Fraction
from perstep.envs import Hook
from perstep.judges import (
    Block,
    Criteria,
    JudgeClient,
    abridged,
    add_feedback,
    answer_in,
    commas,
    investigator,
    joined,
    preference,
    traces,
)
from perstep.models import wait_for
from perstep.rollout import LEARNED, Rollouts, learned
from perstep.transforms import contrast, picked, rivals

_JUDGE, _ADVICE = "investigator", "judge_advice"
_WHOM = (
    "the agent, so that its good attempts stand out",
    "the grader, so that it tells good attempts from poor ones",
)


def cooperated(
    episodes: list[Episode],
    rollouts: Rollouts,
    chat: Model,
    memory: dict[str, Any],
    *,
    criteria: Criteria = (),
    judge_tools: Annotated[Sequence[Hook], BeforeValidator(commas)] = (),
    pair_quality: Fraction = 0.6,
) -> tuple[Data, Metrics]:
    """Pair by the grades of a judge with tools, and keep the pairs that a direct comparison backs.

    Zhou et al. 2025, Anyprefer. The poorest of the others has both models' prompts rewritten.
    """
    asked = f"Grade the agent's work on these criteria. {memory.get(_ADVICE, '')}"
    judge = partial(investigator, chat=chat, criteria=criteria, judge_tools=judge_tools)
    episodes = add_feedback(episodes, partial(judge, judge_prompt=asked), _JUDGE)[0]
    pairs = [
        (best.decision.episode, worst.decision.episode)
        for ranked in rivals(episodes, "group", _JUDGE)
        for best, worst in picked(ranked, "worst")
    ]
    compared = wait_for(preference([side for pair in pairs for side in pair], chat))
    rated = [(said.score, pair) for (_, said), pair in zip(compared, pairs, strict=True)]
    known = sorted(((x, pair) for x, pair in rated if x is not None), key=lambda both: both[0])
    if poor := [pair for quality, pair in known if quality < pair_quality]:
        guidance, client = learned(memory, rollouts.settings), JudgeClient(chat, "cooperated")
        advice = list(zip(_WHOM, (guidance.instructions, memory.get(_ADVICE, "")), strict=True))
        own, memory[_ADVICE] = wait_for(client.each(partial(_rewritten, client, poor[0]), advice))
        memory[LEARNED] = guidance.model_copy(update={"instructions": own}).model_dump(mode="json")
        client.report(episodes, [])
    kept = [made for _, pair in known[len(poor) :] for made in contrast(*pair)]
    return Data(episodes, pairs=kept), {"poor": len(poor)}


async def _rewritten(client: JudgeClient, pair: Sequence[Episode], advice: tuple[str, str]) -> str:
    question, old = prompt_text("anyprefer.rewrite").format(advice[0]), advice[1]
    shown = abridged(
        [*traces(pair), Block("advice", old)], client.room(question), client.chat.count
    )
    return answer_in(await client.prose(f"{joined(shown)}\n{question}")) or old
