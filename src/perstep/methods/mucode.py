"""muCode: a verifier picks a task's best solution, which is imitated in its other states."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle

from perstep import Data, Episode, PreferencePair, SFTExample
from perstep.core import Count, Metrics, action_key, actions_of, groups, with_action
from perstep.engine import Engine
from perstep.judges import step_scores
from perstep.transforms import ScoredAttempt, attempts_in

_MADE_BY = "verified"  # the fingerprints of stored runs on a log hold this name


def passing_over_failing(episodes: list[Episode]) -> Data:
    """Pair each failing attempt with a passing one of its task, put in its place."""
    pairs = []
    for attempts in map(attempts_in, groups(episodes)):
        failing = [attempt for attempt in attempts if not attempt.passed]
        passing = _distinct([attempt for attempt in attempts if attempt.passed])
        for wrong, right in zip(failing, cycle(passing), strict=False):
            there = partial(with_action, wrong.episode, wrong.place)
            pairs.append(PreferencePair(there(right.reply), there(wrong.reply), made_by=_MADE_BY))
    return Data(episodes, pairs=pairs)


def relabelled(
    episodes: list[Episode], engine: Engine, *, keep_per_task: Count = 3
) -> tuple[Data, Metrics]:
    """Imitate a task's best solution in `keep_per_task` of its states. muCode.

    The best is one that passed, if any did, and then the one that the verifier `engine` scores
    highest as a first reply. The states are those of failed attempts first, and then by that score.
    """
    examples, unsolved = [], 0
    for attempts in filter(None, map(attempts_in, groups(episodes))):
        verified = _verified(attempts, engine)
        best = max(attempts, key=lambda a: (a.passed, verified[action_key(a.reply)]))
        ranked = sorted(attempts, key=lambda a: (a.passed, -verified[action_key(a.reply)]))
        states = {actions_of(a.episode)[: a.place]: a for a in ranked}
        for episode, place, _ in list(states.values())[:keep_per_task]:
            examples.append(SFTExample(with_action(episode, place, best.reply)))
        unsolved += not best.passed
    return Data(episodes, examples), {"unsolved": unsolved}


def _distinct(attempts: Sequence[ScoredAttempt]) -> list[ScoredAttempt]:
    return list({action_key(attempt.reply): attempt for attempt in attempts}.values())


def _verified(attempts: Sequence[ScoredAttempt], engine: Engine) -> dict[str, float]:
    """Score each solution as the first reply. One that is too long to read comes last."""
    distinct = _distinct(attempts)
    rows = step_scores(engine, [with_action(a.episode, 0, a.reply) for a in distinct])
    return {
        action_key(attempt.reply): -math.inf if said.score is None else said.score
        for attempt, [said] in zip(distinct, rows, strict=True)
    }
