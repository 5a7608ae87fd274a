"""Training a generative reward model: its verdicts are episodes, for any policy gradient."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from perstep.core.decisions import decisions
from perstep.core.episode import Episode, Message
from perstep.core.groups import task_name
from perstep.core.protocols import Metrics
from perstep.core.steps import LABELS, Names
from perstep.engine.core import Engine
from perstep.judges.learned.generative import Examiner
from perstep.models.reward_inputs import readout_of
from perstep.trainer.labels import step_labels_of

_Samples: TypeAlias = Annotated[int, Field(ge=2)]
_Case: TypeAlias = tuple[list[Message], float]  # a question about a step, and the step's label


def verdicts(
    episodes: list[Episode],
    engine: Engine,
    *,
    labels: Names = LABELS,
    verdict_samples: _Samples = 4,
) -> tuple[list[Episode], Metrics]:
    """Sample verdicts on as many good steps as bad. One that matches the label earns 1.

    Xiong et al. 2025, StepWiser. A batch that has one class alone teaches nothing.
    """
    readout_of(engine, "verdict")
    examiner, rng = Examiner(engine), np.random.default_rng(engine.version)
    found = [case for episode in episodes for _, case in _cases(examiner, episode, labels)]
    good, bad = ([c for c in found if (c[1] >= 0) == side] for side in (True, False))
    size = min(len(good), len(bad))
    cases = [side[i] for side in (good, bad) for i in rng.permutation(len(side))[:size]]
    groups = _sampled(examiner, cases, verdict_samples, engine.version)
    for (_, label), group in zip(cases, groups, strict=True):
        for answer in group:
            _pay(answer, float((_score(examiner, answer) > 0) == (label >= 0)))
    return _together(groups, left_out=len(found) - len(cases))


def gains(
    episodes: list[Episode],
    engine: Engine,
    *,
    labels: Names = LABELS,
    verdict_samples: _Samples = 4,
) -> tuple[list[Episode], Metrics]:
    """Sample scores for the best and the worst step at each place of a task, and pay `gain_reward`.

    A label in [-1, 1] is the step's gain in the chance of success.
    """
    readout_of(engine, "gain")
    examiner, places = Examiner(engine), dict[tuple[str, int], list[_Case]]()
    for episode in episodes:
        for place, case in _cases(examiner, episode, labels):
            places.setdefault((task_name(episode), place), []).append(case)
    ranked = [sorted(rivals, key=lambda case: case[1]) for rivals in places.values()]
    cases = [case for rivals in ranked for case in (rivals[-1], rivals[0])]
    groups = _sampled(examiner, cases, verdict_samples, engine.version)
    said = [[4 * _score(examiner, answer) for answer in group] for group in groups]
    for i, group in enumerate(groups):
        target, rival = (4 * min(1, max(-1, cases[j][1])) for j in (i, i ^ 1))
        for answer, score in zip(group, said[i], strict=True):
            _pay(answer, gain_reward(score, target, said[i ^ 1], rival))
    return _together(groups, left_out=sum(max(0, len(rivals) - 2) for rivals in ranked))


def gain_reward(score: float, target: float, others: Sequence[float], rival: float) -> float:
    """1 - |p - g| / 8 + c |g - g'| / 8, on a scale of -4 to 4. Lee et al. 2025, PRInTS.

    c is the mean, over the scores given to the rival step, of 1 for the right order and else -1.
    """
    lead = math.copysign(1, target - rival)
    comparison = fmean(1 if lead * (score - other) > 0 else -1 for other in others)
    return 1 - abs(score - target) / 8 + comparison * abs(target - rival) / 8


def _cases(examiner: Examiner, episode: Episode, labels: Names) -> Iterator[tuple[int, _Case]]:
    given = step_labels_of(episode, labels)
    for decision in decisions(episode):
        if decision.place in given and (prompt := examiner.prompt(decision)):
            yield decision.place, (prompt, given[decision.place])


def _sampled(
    examiner: Examiner, cases: Sequence[_Case], samples: int, version: int
) -> list[list[Episode]]:
    prompts = [prompt for prompt, _ in cases for _ in range(samples)]
    answers = iter(examiner.sample([(p, version * 2**32 + n) for n, p in enumerate(prompts)]))
    return [
        [Episode(task=f"step-{n}", messages=prompt, steps=s) for s in islice(answers, samples)]
        for n, (prompt, _) in enumerate(cases)
    ]


def _score(examiner: Examiner, answer: Episode) -> float:
    return examiner.scale.scores[answer.steps[-1].text]


def _pay(answer: Episode, reward: float) -> None:
    answer.outcome, answer.success = reward, reward >= 1


def _together(groups: Sequence[list[Episode]], left_out: int) -> tuple[list[Episode], Metrics]:
    answers = [answer for group in groups for answer in group]
    earned = {"reward": fmean(answer.outcome or 0.0 for answer in answers)} if answers else {}
    return answers, earned | {"steps_left_out": left_out}
