"""Pairs from playing on: an episode against a branch that leaves it at a chosen step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, pairwise, permutations, repeat
from random import Random
from statistics import fmean
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, Field

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.settings import Count
from perstep.core.steps import is_missing
from perstep.judges.finding import Found
from perstep.judges.llm.answers import Number, Prose, undecided, verdict
from perstep.judges.llm.client import JudgeClient, llm_judge
from perstep.judges.llm.render import Block
from perstep.judges.llm.rubric import recorded
from perstep.judges.rollouts import continuations
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts
from perstep.teach.pairing import Margin, Taught, actions_of, contrast, leads, taught
from perstep.transforms.lessons import played

_Temperatures: TypeAlias = Annotated[Sequence[Annotated[float, Field(gt=0)]], Field(min_length=1)]

_KEY = "key_segment"
_QUESTION = (
    "The agent went back to step {first} and tried again, with a better result than that of the "
    "attempt shown as replaced. From step {first}, which is the shortest run of steps that "
    "explains the gain? It ends at step {last} at the latest."
)
_FORM = 'End with one line of JSON: {"reason": "one sentence", "last": the NUMBER of its last step}'


class _Segment(BaseModel):
    last: Number
    reason: Prose = ""


@llm_judge
def key_segment(episodes: list[Episode], client: JudgeClient) -> list[Found]:
    """Say of each best branch how many of its steps explain why it beat its parent."""

    async def judge(pair: tuple[Episode, Episode]) -> Found:
        branch, parent = pair
        start, end = branch.shared, min(len(branch.steps), len(parent.steps))
        if end - start == 1:
            return branch, verdict(None, steps=1)
        question = client.question(_QUESTION.format(first=start + 1, last=end), _FORM)
        replaced = [Block("replaced", parent.steps[i].text, i) for i in range(start, end)]
        record = await recorded(client, branch, question, after=replaced)
        answers = await client.answers(f"{record}\n{question}", _Segment) if record else []
        if not answers or not start < answers[-1].last <= end:
            return branch, undecided()
        return branch, verdict(None, answers[-1].reason, steps=answers[-1].last - start)

    return client.each(judge, _improvements(episodes))


def segments(episodes: list[Episode]) -> Taught:
    """Prefer each best branch to its parent, over equally many steps. Kong et al. 2025, SDPO.

    The judge `key_segment` says how many. Without it they are as many as both sides have.
    """
    lessons, unread = [], 0
    for branch, parent in _improvements(episodes):
        if is_missing(branch, _KEY):
            unread += 1
            continue
        most = min(len(branch.steps), len(parent.steps)) - branch.shared
        steps = next((f.meta["steps"] for f in branch.feedback if f.source == _KEY), most)
        lessons += contrast(branch, parent, "segments", branch.shared, steps)
    return taught(episodes, lessons, unread=unread)


def step_controlled(
    episodes: list[Episode],
    rollouts: Rollouts,
    memory: dict[str, Any],
    *,
    branches: Count = 4,
    temperatures: _Temperatures = (1.1, 1.2, 1.3, 1.4),
) -> Taught:
    """Redo each success from a random step until it fails, and prefer the original from there.

    The i-th new step is sampled at the i-th temperature, and all later ones at the last.
    Lu et al. 2024, SCDPO.
    """
    rollouts = _afresh(rollouts, memory)
    won = [e for e in played(episodes) if e.success and e.own_steps]
    places = (Random(f"{rollouts.settings.seed}/{e.id}").choice(_own(e)) for e in won)
    points, lessons = list(map(Branch, won, places)), []
    for attempt in range(branches):
        tried, points = (
            zip(points, _heated(points, rollouts, temperatures, attempt), strict=True),
            [],
        )
        for point, branch in tried:
            pair = contrast(point.episode, branch, "step_controlled", point.shared)
            if pair and branch.success is False:
                lessons += pair
            else:
                points.append(point)
    return taught(episodes, lessons, never_failed=len(points))


def step_negatives(
    episodes: list[Episode],
    rollouts: Rollouts,
    memory: dict[str, Any],
    *,
    value_rollouts: Count = 5,
) -> Taught:
    """Reject, in each failure, the first step of the lowest advantage V(after) - V(before).

    The step that is preferred is that of the best rollout from before it. Setlur et al. 2024.
    """
    rollouts = _afresh(rollouts, memory)
    lost = [e for e in played(episodes) if e.success is False and e.score is not None]
    states = [(episode, place) for episode in lost for place in _own(episode)]
    found = iter(continuations(states, episodes, rollouts, value_rollouts, "negatives"))
    lessons = []
    for episode in lost:
        tries = [next(found) for _ in _own(episode)]
        values = map(_mean_return, [*tries, [episode]])
        falls = {
            n: before - after
            for n, (before, after) in enumerate(pairwise(values))
            if before is not None and after is not None and leads(before, after)
        }
        if falls:
            pit = max(falls, key=lambda n: round(falls[n], 9))
            for better in _better(tries[pit], episode)[:1]:
                lessons += contrast(better, episode, "step_negatives", better.shared, 1)
    return taught(episodes, lessons)


def against_expert(
    episodes: list[Episode],
    rollouts: Rollouts,
    memory: dict[str, Any],
    *,
    value_rollouts: Count = 5,
    pair_margin: Margin = 0.01,
) -> Taught:
    """Play on from each of the expert's states, and prefer whichever side is clearly the better.

    It must lead by the margin in its return, and in its first step's value, the mean return of
    rollouts after that step. From the start, the return alone decides. Xiong et al. 2024, IPR.
    """
    rollouts = _afresh(rollouts, memory)
    experts = [episode for episode in played(episodes) if episode.score is not None]
    if not experts:
        raise InputError("against_expert needs episodes with an outcome, which --env can replay")
    states = [(episode, place) for episode in experts for place in _own(episode)]
    tries = continuations(states, episodes, rollouts, 1, "explore")
    ranked = [
        (place, better, worse)
        for (expert, place), tried in zip(states, tries, strict=True)
        for own in tried
        for better, worse in permutations([expert, own])
        if leads(better.score, worse.score, pair_margin)
    ]
    split = [(n, a, b) for n, a, b in ranked if n and _differ(a, b, n)]
    values = _values([(e, n + 1) for n, a, b in split for e in (a, b)], rollouts, value_rollouts)
    clear = map(leads, values[::2], values[1::2], repeat(pair_margin))
    kept = [*(pair for pair in ranked if not pair[0]), *compress(split, clear)]
    lessons = [side for n, a, b in kept for side in contrast(a, b, "against_expert", n)]
    return taught(episodes, lessons, without_outcome=len(played(episodes)) - len(experts))


def _afresh(rollouts: Rollouts, memory: dict[str, Any]) -> Rollouts:
    """Draw from another seed each time, since an episode of a log comes up again under its id."""
    memory["forkings"] = memory.get("forkings", 0) + 1
    seed = rollouts.settings.seed ^ memory["forkings"] << 32
    return replace(rollouts, settings=rollouts.settings.model_copy(update={"seed": seed}))


def _improvements(episodes: Sequence[Episode]) -> list[tuple[Episode, Episode]]:
    """Return the best branch at each fork, with its parent, wherever it is the better one."""
    by_id, forks = {e.id: e for e in played(episodes)}, dict[tuple[str, int], list[Episode]]()
    for episode in by_id.values():
        if episode.parent and episode.parent.episode in by_id:
            forks.setdefault((episode.parent.episode, episode.shared), []).append(episode)
    return [
        (best, by_id[name])
        for (name, _), branches in forks.items()
        for best in _better(branches, by_id[name])[:1]
    ]


def _better(branches: Sequence[Episode], parent: Episode) -> list[Episode]:
    """Return the branches that left the parent by another action and beat it, the best first."""
    found = [e for e in branches if leads(e.score, parent.score) and _differ(e, parent, e.shared)]
    return sorted(found, key=_return, reverse=True)


def _differ(first: Episode, second: Episode, place: int) -> bool:
    return actions_of(first, place, place + 1) != actions_of(second, place, place + 1)


def _heated(
    points: Sequence[Branch], rollouts: Rollouts, temperatures: Sequence[float], attempt: int
) -> list[Episode]:
    """Play from each point to the end: a step at each temperature, and the rest at the last."""
    if not (but := getattr(rollouts.policy, "with_sampling", None)):
        raise InputError("step_controlled needs a local model, whose temperature it can change")
    going, reached = dict(enumerate(points)), dict[int, Episode]()
    for number, temperature in enumerate(temperatures, 1):
        steps = None if number == len(temperatures) else 1
        hot = replace(rollouts, policy=but(temperature=temperature))
        asked = [point._replace(steps=steps) for point in going.values()]
        reached |= zip(going, hot.branch(asked, f"heat{attempt}.{number}"), strict=True)
        going = {n: Branch(e, len(e.steps)) for n, e in reached.items() if e.status == "open"}
    return list(reached.values())


def _values(
    states: Sequence[tuple[Episode, int]], rollouts: Rollouts, count: int
) -> list[float | None]:
    """Return the mean return from each state. At an episode's end, that is its own."""
    going = [(episode, taken) for episode, taken in states if taken < len(episode.steps)]
    tries = iter(continuations(going, [], rollouts, count, "step-value"))
    return [_mean_return(next(tries) if n < len(e.steps) else [e]) for e, n in states]


def _own(episode: Episode) -> range:
    return range(episode.shared, len(episode.steps))


def _mean_return(episodes: Sequence[Episode]) -> float | None:
    return fmean(map(_return, episodes)) if episodes else None


def _return(episode: Episode) -> float:
    assert episode.score is not None
    return episode.score
