"""A policy and a judge whose prompts are both rewritten when their pairs come out poor."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from perstep.core.episode import Episode
from perstep.core.protocols import Chat
from perstep.credit.operations import Fraction
from perstep.envs.hooks import Hook
from perstep.judges.feedback import add_feedback
from perstep.judges.llm.client import JudgeClient
from perstep.judges.llm.criteria import Criteria
from perstep.judges.llm.investigator import investigator
from perstep.judges.llm.options import commas
from perstep.judges.llm.preference import preference
from perstep.judges.llm.render import Block
from perstep.judges.llm.windows import abridged, joined
from perstep.optimize.evidence import traces
from perstep.optimize.rewriter import answer_in
from perstep.rollout.groups import Rollouts
from perstep.rollout.guidance import LEARNED, learned
from perstep.teach.grading import extremes
from perstep.teach.pairing import Taught, contrast, taught

_JUDGE, _ADVICE = "investigator", "judge_advice"
_REWRITE = (
    "The first attempt was graded above the second, but a reviewer does not find it clearly "
    "better. Write new advice for {}. Write only the advice, in a few sentences."
)
_WHOM = (
    "the agent, so that its good attempts stand out",
    "the grader, so that it tells good attempts from poor ones",
)


def cooperated(
    episodes: list[Episode],
    rollouts: Rollouts,
    chat: Chat,
    memory: dict[str, Any],
    *,
    criteria: Criteria = (),
    judge_tools: Annotated[Sequence[Hook], BeforeValidator(commas)] = (),
    pair_quality: Fraction = 0.6,
) -> Taught:
    """Pair by the grades of a judge with tools, and keep the pairs that a direct comparison backs.

    Zhou et al. 2025, Anyprefer. The poorest of the others has both models' prompts rewritten.
    """
    asked = f"Grade the agent's work on these criteria. {memory.get(_ADVICE, '')}"
    judge = partial(investigator, chat=chat, criteria=criteria, judge_tools=judge_tools)
    episodes = add_feedback(episodes, partial(judge, judge_prompt=asked), _JUDGE)[0]
    pairs = list(extremes(episodes, _JUDGE))
    compared = preference([side for pair in pairs for side in pair], chat)
    rated = [(said.score, pair) for (_, said), pair in zip(compared, pairs, strict=True)]
    known = sorted(((x, pair) for x, pair in rated if x is not None), key=lambda both: both[0])
    if poor := [pair for quality, pair in known if quality < pair_quality]:
        guidance, client = learned(memory, rollouts.settings), JudgeClient(chat, "cooperated")
        advice = list(zip(_WHOM, (guidance.instructions, memory.get(_ADVICE, "")), strict=True))
        own, memory[_ADVICE] = client.each(partial(_rewritten, client, poor[0]), advice)
        memory[LEARNED] = guidance.model_copy(update={"instructions": own}).model_dump(mode="json")
        client.report(episodes, [])
    lessons = [side for _, pair in known[len(poor) :] for side in contrast(*pair, "cooperated", 0)]
    return taught(episodes, lessons, poor=len(poor))


async def _rewritten(client: JudgeClient, pair: Sequence[Episode], advice: tuple[str, str]) -> str:
    question, old = _REWRITE.format(advice[0]), advice[1]
    shown = abridged(
        [*traces(pair), Block("advice", old)], client.room(question), client.chat.count
    )
    return answer_in(await client.prose(f"{joined(shown)}\n{question}")) or old
