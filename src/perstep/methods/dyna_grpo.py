"""ReSim and Dyna-GRPO: the policy learns to foresee what its actions lead to."""

from collections import defaultdict
from statistics import fmean
from typing import Annotated, TypeAlias

from pydantic import Field

from perstep import Branch, Data, Episode, SFTExample, text_of
from perstep.core import (
    REASONING,
    Decision,
    Metrics,
    action_key,
    by_prompt,
    played,
    prompt_text,
    random_place,
    seen_messages,
    with_action,
)
from perstep.rollout import Rollouts, unprompted
from perstep.transforms import leads

_Depth: TypeAlias = Annotated[int, Field(ge=1)]


def simulations(episodes: list[Episode], *, foresight: _Depth = 2) -> Data:
    """Where a tree forks, make an example that thinks through each branch and then takes the best.

    Yu et al. 2025, ReSim. An action is worth the mean return of the episodes that took it.
    """
    forks = defaultdict[bytes, dict[str, list[Decision]]](dict)
    for episode in (e for e in played(episodes) if e.score is not None):
        for prompt, turn in by_prompt(episode):
            forks[prompt].setdefault(action_key(turn.reply()), []).append(turn)
    examples = []
    for options in (list(taken.values()) for taken in forks.values()):
        values = [fmean(map(_return, alike)) for alike in options]
        if leads(max(values), min(values)):
            shown = [max(alike, key=_return) for alike in options]
            thought = "\n".join(_future(turn.episode, turn.place, foresight) for turn in shown)
            best = shown[values.index(max(values))]
            action = best.reply() | {REASONING: thought}
            examples.append(SFTExample(with_action(best.episode, best.place, action)))
    return Data(episodes, examples)


def foreseen(
    episodes: list[Episode], rollouts: Rollouts, *, foresight: _Depth = 2
) -> tuple[Data, Metrics]:
    """Redo a step of each failure with its real future in view, and imitate it if that did better.

    Yu et al. 2025, Dyna-GRPO. The example does not hold the future, which is thus to be foreseen.
    """
    lost = [e for e in played(episodes) if e.score is not None and not e.success]
    places = map(random_place, lost)
    points = [
        Branch(
            episode,
            place,
            advice=prompt_text("dyna_grpo.again").format(_future(episode, place, foresight)),
        )
        for episode, place in zip(lost, places, strict=True)
    ]
    examples = [
        SFTExample(unprompted(branch, episode, steps=1))
        for episode, branch in zip(lost, rollouts.branch(points, "seen", keep=False), strict=True)
        if leads(branch.score, episode.score)
    ]
    return Data(episodes, examples), {"tried": len(points), "improved": len(examples)}


def _future(episode: Episode, place: int, depth: int) -> str:
    told = (
        f'"{step.text}" leads to: {text_of(seen_messages(step)) or "nothing more"}'
        for step in episode.steps[place : place + depth]
    )
    return f"{'; then '.join(told)}. That way scores {episode.score:g}."


def _return(turn: Decision) -> float:
    return turn.episode.score or 0.0
