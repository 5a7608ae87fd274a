"""Learning what the environment will do: in a policy's thoughts, or in a model of its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Annotated, TypeAlias

from pydantic import Field

from perstep.core.decisions import Decision, by_prompt
from perstep.core.episode import Episode, Message, text_of
from perstep.core.protocols import Metrics
from perstep.core.seeds import random_place
from perstep.core.steps import REASONING, action_key, seen_messages
from perstep.envs.simulated import CONTINUES, FAILED, SUCCEEDED, Story
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts
from perstep.teach.advising import unprompted
from perstep.teach.pairing import leads
from perstep.transforms.lessons import addressed, exchange, imitated, instead, played

WORLD = "world"  # the recipe's model

_Depth: TypeAlias = Annotated[int, Field(ge=1)]
_AGAIN = "You tried this out. {}\nWith that in mind, give the best next action."


def simulations(episodes: list[Episode], *, foresight: _Depth = 2) -> list[Episode]:
    """Where a tree forks, teach thinking through what each branch met, and then taking the best.

    Yu et al. 2025, ReSim. An action is worth the mean return of the episodes that took it.
    """
    forks = defaultdict[bytes, dict[str, list[Decision]]](dict)
    for episode in (e for e in played(episodes) if e.score is not None):
        for prompt, turn in by_prompt(episode):
            forks[prompt].setdefault(action_key(turn.reply()), []).append(turn)
    lessons = []
    for options in (list(taken.values()) for taken in forks.values()):
        values = [fmean(map(_return, alike)) for alike in options]
        if leads(max(values), min(values)):
            shown = [max(alike, key=_return) for alike in options]
            thought = "\n".join(_future(turn.episode, turn.place, foresight) for turn in shown)
            best = shown[values.index(max(values))]
            action = best.reply() | {REASONING: thought}
            lessons.append(imitated(instead(best.episode, "simulations", best.place, action)))
    return episodes + lessons


def foreseen(
    episodes: list[Episode], rollouts: Rollouts, *, foresight: _Depth = 2
) -> tuple[list[Episode], Metrics]:
    """Redo a step of each failure with its real future in view, and imitate it if that did better.

    Yu et al. 2025, Dyna-GRPO. The lesson does not hold the future, which is thus to be foreseen.
    """
    lost = [e for e in played(episodes) if e.score is not None and not e.success]
    places = map(random_place, lost)
    points = [
        Branch(episode, place, advice=_AGAIN.format(_future(episode, place, foresight)))
        for episode, place in zip(lost, places, strict=True)
    ]
    lessons = [
        imitated(unprompted(branch, episode, "foreseen", steps=1))
        for episode, branch in zip(lost, rollouts.branch(points, "seen", keep=False), strict=True)
        if leads(branch.score, episode.score)
    ]
    return episodes + lessons, {"tried": len(points), "improved": len(lessons)}


def world_lessons(episodes: list[Episode]) -> list[Episode]:
    """Teach the model `world` whether each action ends the task, and else what it returns."""
    return episodes + [
        addressed(imitated(exchange(episode, "world_lessons", prompt, reply)), WORLD)
        for episode in played(episodes)
        for prompt, reply in _happenings(episode)
    ]


def _happenings(episode: Episode) -> Iterator[tuple[Sequence[Message], str]]:
    for step, story in list(zip(episode.steps, Story.of(episode), strict=True))[episode.shared :]:
        if step is not episode.steps[-1] or episode.status != "done":
            if result := text_of(seen_messages(step)):
                yield from ((story.asking_status, CONTINUES), (story.asking_result, result))
        elif episode.success is not None:
            yield story.asking_status, SUCCEEDED if episode.success else FAILED


def _future(episode: Episode, place: int, depth: int) -> str:
    told = (
        f'"{step.text}" leads to: {text_of(seen_messages(step)) or "nothing more"}'
        for step in episode.steps[place : place + depth]
    )
    return f"{'; then '.join(told)}. That way scores {episode.score:g}."


def _return(turn: Decision) -> float:
    return turn.episode.score or 0.0
