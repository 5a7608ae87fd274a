"""CDF: another kind of feedback for each third of the prompts, by how hard they are."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from perstep import Data, Episode, Feedback, Model, PreferencePair
from perstep.core import Metrics, action_message, excerpt, prompt_text
from perstep.engine import Engine
from perstep.envs import words
from perstep.judges import JudgeClient, episode_record, judge_messages, preference
from perstep.models import drafts, openings, wait_for
from perstep.rollout import uncertainty
from perstep.transforms import REVISE

_Ranked: TypeAlias = tuple[Episode, Episode]
_CRITIQUE_TOKENS = 256


def by_difficulty(episodes: list[Episode], engine: Engine, chat: Model) -> tuple[Data, Metrics]:
    """Replace the batch by the starting policy's answers, in thirds by their perplexity.

    An easy answer is criticised and the policy revises it. A medium one gets a comment that asks
    `rewrite` to refine it. A hard one is compared with a second sample.
    """
    answers = filter(None, drafts(engine, openings(episodes)))
    ranked = sorted(answers, key=lambda answer: uncertainty(answer.steps[0]))
    low, high = (round(len(ranked) * third / 3) for third in (1, 2))
    easy, medium, hard = ranked[:low], ranked[low:high], ranked[high:]
    for answer in medium:
        answer.steps[0].feedback = [Feedback(source="refinement", text=prompt_text("cdf.refine"))]
    counts = {"easy": len(easy), "medium": len(medium), "hard": float(len(hard))}
    pairs = [*_revised(easy, engine, chat), *_compared(hard, engine, chat)]
    return Data(medium, pairs=[PreferencePair(excerpt(a), excerpt(b)) for a, b in pairs]), counts


def _revised(answers: Sequence[Episode], engine: Engine, chat: Model) -> Iterator[_Ranked]:
    """Put what the policy writes after a critique before its answer, both without the critique."""
    client = JudgeClient(chat, "by_difficulty", judge_tokens=_CRITIQUE_TOKENS)

    async def criticise(answer: Episode) -> str:
        record = await episode_record(client, answer, prompt_text("cdf.criticise"))
        return words(
            (
                record
                and await client.reply(judge_messages(f"{record}\n{prompt_text('cdf.criticise')}"))
            )
            or {}
        )

    said = zip(answers, wait_for(client.each(criticise, answers)), strict=True)
    criticised = [(answer, text) for answer, text in said if text]
    client.report(answers, [])
    revisions = drafts(engine, [_told(answer, text) for answer, text in criticised])
    for (answer, _), revised in zip(criticised, revisions, strict=True):
        if revised and revised.steps[0].text != answer.steps[0].text:
            yield answer.model_copy(update={"steps": revised.steps}), answer


def _told(answer: Episode, critique: str) -> Episode:
    said = [action_message(answer.steps[0]), {"role": "user", "content": f"{critique}\n\n{REVISE}"}]
    return answer.model_copy(update={"messages": answer.messages + said})


def _compared(answers: Sequence[Episode], engine: Engine, chat: Model) -> Iterator[_Ranked]:
    others = zip(answers, drafts(engine, answers, draw=1), strict=True)
    pairs = [(a, b) for a, b in others if b and a.steps[0].text != b.steps[0].text]
    seated = [
        side.model_copy(update={"group": str(number), "id": f"{number}/{place}"})
        for number, pair in enumerate(pairs)
        for place, side in enumerate(pair)
    ]
    for (first, second), (_, verdict) in zip(
        pairs, wait_for(preference(seated, chat)), strict=True
    ):
        if verdict.score not in (None, 0.5):
            yield (first, second) if verdict.score > 0.5 else (second, first)
