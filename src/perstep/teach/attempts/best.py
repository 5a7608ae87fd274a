"""Teaching a task's best attempts as the answer to the policy's own failed ones."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Annotated, NamedTuple

from pydantic import Field

from perstep.core.episode import Episode, Message, Step
from perstep.core.errors import InputError
from perstep.core.groups import groups
from perstep.core.loading import Location
from perstep.core.protocols import Metrics
from perstep.core.settings import Count
from perstep.core.steps import action_key, action_message, signal
from perstep.engine.core import Engine
from perstep.judges.learned.scoring import step_scores
from perstep.models.loading import open_chat
from perstep.models.teacher import ChatPolicy
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts
from perstep.teach.pairing import actions_of
from perstep.transforms.lessons import excerpt, imitated, instead, played, preferred

_LARGEST_EXPONENT = 30  # beyond it, a gradient's norm overflows float32


class _Attempt(NamedTuple):
    episode: Episode
    place: int
    score: float

    @property
    def reply(self) -> Message:
        return action_message(self.episode.steps[self.place])

    @property
    def passed(self) -> bool:
        return self.score >= 1


def best_retries(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    branches: Count = 4,
    judge_model: Location | None = None,
    reward_temperature: Annotated[float, Field(gt=0)] = 0.4,
) -> tuple[list[Episode], Metrics]:
    """Imitate each attempt, and the best of `branches` others at each retry. RISE.

    Each is one example, of weight exp(turn_score / reward_temperature).
    """
    own = _attempts(episodes)
    retries = [attempt for attempt in own if attempt.place]
    teacher = ChatPolicy(open_chat(str(judge_model)), rollouts.settings) if judge_model else None
    points = [
        Branch(a.episode, a.place, 1, policy=teacher) for a in retries for _ in range(branches)
    ]
    drawn = rollouts.branch(points, "retry", keep=False)
    rivals = (_attempts(drawn[at : at + branches]) for at in range(0, len(drawn), branches))
    best = [max(some, key=lambda attempt: attempt.score) for some in rivals if some]
    lessons = [
        imitated(excerpt(episode, "retries", at, at + 1), _weight(score, reward_temperature))
        for episode, at, score in own + best
    ]
    return episodes + lessons, {"retries": len(retries), "passed": sum(a.passed for a in best)}


def passing_over_failing(episodes: list[Episode]) -> list[Episode]:
    """Pair each failing attempt with a passing one of its task, put in its place."""
    pairs: list[Episode] = []
    for attempts in map(_attempts, groups(episodes)):
        failing = [attempt for attempt in attempts if not attempt.passed]
        passing = _distinct([attempt for attempt in attempts if attempt.passed])
        for wrong, right in zip(failing, cycle(passing), strict=False):
            there = partial(instead, wrong.episode, "verified", wrong.place)
            pairs += preferred(there(right.reply), there(wrong.reply))
    return episodes + pairs


def relabelled(
    episodes: list[Episode], engine: Engine, *, keep_per_task: Count = 3
) -> tuple[list[Episode], Metrics]:
    """Imitate a task's best solution in `keep_per_task` of its states. muCode.

    The best is one that passed, if any did, and then the one that the verifier `engine` scores
    highest as a first reply. The states are those of failed attempts first, and then by that score.
    """
    lessons, unsolved = [], 0
    for attempts in filter(None, map(_attempts, groups(episodes))):
        verified = _verified(attempts, engine)
        best = max(attempts, key=lambda a: (a.passed, verified[action_key(a.reply)]))
        ranked = sorted(attempts, key=lambda a: (a.passed, -verified[action_key(a.reply)]))
        states = {actions_of(a.episode)[: a.place]: a for a in ranked}
        for episode, place, _ in list(states.values())[:keep_per_task]:
            lessons.append(imitated(instead(episode, "relabelled", place, best.reply)))
        unsolved += not best.passed
    return episodes + lessons, {"unsolved": unsolved}


def _attempts(episodes: Sequence[Episode]) -> list[_Attempt]:
    return [
        _Attempt(episode, place, _score(step))
        for episode in played(episodes)
        for place, step in enumerate(episode.own_steps, episode.shared)
        if step.train
    ]


def _score(step: Step) -> float:
    if (score := signal(step, "turn_score")) is None:
        raise InputError(
            "this method needs attempts at one task, each with a turn_score, as --env retry and "
            "--env code give. The first wraps any single-turn environment, as env.inner."
        )
    return score


def _distinct(attempts: Sequence[_Attempt]) -> list[_Attempt]:
    return list({action_key(attempt.reply): attempt for attempt in attempts}.values())


def _verified(attempts: Sequence[_Attempt], engine: Engine) -> dict[str, float]:
    """Score each solution as the first reply. One that is too long to read comes last."""
    distinct = _distinct(attempts)
    rows = step_scores(engine, [instead(a.episode, "verified", 0, a.reply) for a in distinct])
    return {
        action_key(attempt.reply): -math.inf if said.score is None else said.score
        for attempt, [said] in zip(distinct, rows, strict=True)
    }


def _weight(score: float, temperature: float) -> float:
    if score / temperature > _LARGEST_EXPONENT:
        raise InputError(f"a turn_score of {score:g} needs a higher reward_temperature")
    return math.exp(score / temperature)
