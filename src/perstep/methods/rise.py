"""RISE: imitating the best retry after each of the policy's own attempts."""

import math
from typing import Annotated

from pydantic import Field

from perstep import Branch, Data, Episode, InputError, SFTExample
from perstep.core import Count, Location, Metrics, excerpt
from perstep.models import TeacherPolicy, open_model
from perstep.rollout import Rollouts
from perstep.transforms import attempts_in

_LARGEST_EXPONENT = 30  # beyond it, a gradient's norm overflows float32


def best_retries(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    branches: Count = 4,
    judge_model: Location | None = None,
    reward_temperature: Annotated[float, Field(gt=0)] = 0.4,
) -> tuple[Data, Metrics]:
    """Imitate each attempt, and the best of `branches` others at each retry. RISE.

    Each is one example, of weight exp(turn_score / reward_temperature).
    """
    own = attempts_in(episodes)
    retries = [attempt for attempt in own if attempt.place]
    teacher = (
        TeacherPolicy(open_model(str(judge_model)), rollouts.settings) if judge_model else None
    )
    points = [
        Branch(a.episode, a.place, 1, policy=teacher) for a in retries for _ in range(branches)
    ]
    drawn = rollouts.branch(points, "retry", keep=False)
    rivals = (attempts_in(drawn[at : at + branches]) for at in range(0, len(drawn), branches))
    best = [max(some, key=lambda attempt: attempt.score) for some in rivals if some]
    examples = [
        SFTExample(excerpt(episode, at, at + 1), _weight(score, reward_temperature))
        for episode, at, score in own + best
    ]
    return Data(episodes, examples), {
        "retries": len(retries),
        "passed": sum(a.passed for a in best),
    }


def _weight(score: float, temperature: float) -> float:
    if score / temperature > _LARGEST_EXPONENT:
        raise InputError(f"a turn_score of {score:g} needs a higher reward_temperature")
    return math.exp(score / temperature)
