"""Monte-Carlo values: what the policy goes on to earn from each state of an episode."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Annotated

from pydantic import Field

from perstep.episode import Episode, Feedback, Step
from perstep.rollout.groups import Branch, Rollouts
from perstep.rollout.points import origin


def value(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    value_rollouts: Annotated[int, Field(ge=1)] = 9,
) -> Iterator[tuple[Episode | Step, Feedback]]:
    """V(s) = the mean return of fresh rollouts from s, and 0 where the episode has ended.

    Kazemnejad et al. 2024, VinePPO. A state that branches share is valued once. Rollouts with no
    score are left out, and a state that has none left gets no value.
    """
    by_id = {episode.id: episode for episode in episodes}
    sound = [episode for episode in episodes if episode.status != "failed"]
    states = {
        ((first := origin(episode, taken, by_id)).id, taken): Branch(first, taken)
        for episode in sound
        for taken in range(len(episode.steps) + (episode.status == "open"))
    }
    points = [point for point in states.values() for _ in range(value_rollouts)]
    played = iter(rollouts.branch(points, "value", keep=False))
    values = {key: _mean([next(played) for _ in range(value_rollouts)]) for key in states}
    for episode in sound:
        subjects: list[Episode | Step] = [episode, *episode.steps]
        for taken, subject in enumerate(subjects):
            if taken == len(episode.steps) and episode.status != "open":
                yield subject, Feedback(source="value", kind="value", score=0.0)
            elif estimate := values[origin(episode, taken, by_id).id, taken]:
                yield subject, estimate


def _mean(branches: Sequence[Episode]) -> Feedback | None:
    returns = [_return(branch) for branch in branches if branch.score is not None]
    if not returns:
        return None
    meta: dict[str, float] = {"rollouts": len(returns)}
    if len(returns) > 1:
        meta["standard_error"] = stdev(returns) / math.sqrt(len(returns))
    return Feedback(source="value", kind="value", score=fmean(returns), meta=meta)


def _return(branch: Episode) -> float:
    return math.fsum([branch.outcome or 0.0, *(step.reward for step in branch.own_steps)])
