"""Meta-Rewarding: one model answers, grades its answers, and compares its own gradings."""

import asyncio
from collections.abc import Sequence
from itertools import permutations
from statistics import fmean, pvariance
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import Field

from perstep import Data, Episode, Policy, PreferencePair, Step
from perstep.core import (
    Message,
    Metrics,
    action_message,
    derived,
    episode_seed,
    excerpt,
    groups,
    played,
    prompt_text,
)
from perstep.judges import (
    Block,
    CriticTokens,
    JudgeClient,
    abridged,
    as_critic,
    course,
    critic_turn,
    joined,
    judge_messages,
)
from perstep.models import ask_each

if TYPE_CHECKING:
    from perstep.engine import Engine


_GRADES = "12345"
_GRADE: Message = {"role": "user", "content": "Now grade it from 1 (useless) to 5 (flawless)."}


class Graded(NamedTuple):
    """An episode as its judge read it, and judgements of it: each some reasons and a grade."""

    episode: Episode
    record: str
    judgements: list[list[Step]]

    @property
    def grades(self) -> list[int]:
        return [int(grade.text) for _, grade in self.judgements]


def meta_rewarding(
    episodes: list[Episode],
    engine: "Engine",
    *,
    judgements: Annotated[int, Field(ge=2)] = 4,
    length_control: Annotated[float, Field(ge=0, lt=0.5)] = 0.3,
    critic_tokens: CriticTokens = 64,
) -> tuple[Data, Metrics]:
    """Add for each task a pair of answers, and a pair of judgements of its most disputed answer.

    Wu et al. 2024. No outcome, reward or label is read.
    """
    judge, client = as_critic(engine, critic_tokens)
    room = client.room(
        prompt_text("meta_rewarding.compare") + prompt_text("meta_rewarding.assess"), replies=2
    )

    async def pairs(group: list[Episode]) -> tuple[list[PreferencePair], list[PreferencePair]]:
        graded = await asyncio.gather(
            *(_graded(judge, e, _record(client, e, room), judgements) for e in group)
        )
        disputed = max(graded, key=lambda one: pvariance(one.grades))
        return _answer_pair(graded, length_control), await _judgement_pair(client, disputed)

    found = ask_each(pairs, groups(sound := played(episodes)), "Grading")
    client.report(sound, ())
    answers, judged = ([pair for both in found for pair in both[i]] for i in (0, 1))
    counts: Metrics = {"answer_pairs": len(answers), "judgement_pairs": len(judged)}
    return Data(episodes, pairs=answers + judged), counts


def controlled(scores: Sequence[float], lengths: Sequence[int], rho: float) -> tuple[int, int]:
    """Return the shortest of the top scores and the longest of the bottom ones, by index.

    Each tier is the share `rho` of the range of the scores.
    """
    band, places = rho * (max(scores) - min(scores)), range(len(scores))
    top = (i for i in places if scores[i] >= max(scores) - band)
    bottom = (i for i in places if scores[i] <= min(scores) + band)
    return min(top, key=lengths.__getitem__), max(bottom, key=lengths.__getitem__)


def _record(client: JudgeClient, episode: Episode, room: int) -> str:
    """The record ends with the last action, since what follows may well be the verdict."""
    head, room = client.head(episode, room)
    whole = [b for b in course(episode) if b.tag == "action" or b.step != len(episode.steps) - 1]
    if (shown := abridged(whole, room, client.chat.count)) != whole:
        client.note("were shortened to fit the context", episode)
    return head + joined(shown)


async def _graded(judge: Policy, episode: Episode, record: str, count: int) -> Graded:
    async def judgement(number: int) -> list[Step]:
        prompt = judge_messages(f"{record}\n{prompt_text('meta_rewarding.assess')}")
        with judge.conversation(episode_seed(episode, number)) as act:
            reasons = await critic_turn(act, prompt)
            asked = [*prompt, action_message(reasons), _GRADE]
            return [reasons, await critic_turn(act, asked, *_GRADES)]

    return Graded(episode, record, await asyncio.gather(*map(judgement, range(count))))


def _answer_pair(graded: Sequence[Graded], rho: float) -> list[PreferencePair]:
    scores = [fmean(one.grades) for one in graded]
    said = [[step.text for step in one.episode.steps] for one in graded]
    best, worst = controlled(scores, [sum(map(len, texts)) for texts in said], rho)
    if scores[best] == scores[worst] or said[best] == said[worst]:
        return []
    return [PreferencePair(excerpt(graded[best].episode), excerpt(graded[worst].episode))]


async def _judgement_pair(client: JudgeClient, graded: Graded) -> list[PreferencePair]:
    """Every two judgements meet in both orders, which cancels a liking for either position."""
    texts = [f"{reasons.text}\nGrade: {grade.text} of 5" for reasons, grade in graded.judgements]
    bouts = list(permutations(range(len(texts)), 2))
    shown = [[Block("assessment_A", texts[a]), Block("assessment_B", texts[b])] for a, b in bouts]
    prompts = [
        f"{graded.record}{joined(both)}\n{prompt_text('meta_rewarding.compare')}" for both in shown
    ]
    wins = [0.0] * len(texts)
    for (a, b), chance in zip(bouts, await client.chances(prompts, "A", "B"), strict=True):
        if chance is None:
            return []  # `JudgeClient` has counted the failure
        wins[a], wins[b] = wins[a] + chance, wins[b] + 1 - chance
    ends = wins.index(max(wins)), wins.index(min(wins))
    if texts[ends[0]] == texts[ends[1]]:
        return []
    chosen, rejected = (derived(graded.episode, graded.judgements[i], (), ()) for i in ends)
    return [PreferencePair(chosen, rejected)]
