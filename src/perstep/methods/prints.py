"""PRInTS: a generative reward model that scores a step's gain."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from perstep import Episode
from perstep.core import LABELS, Metrics, Names, task_name
from perstep.judges import (
    GenerativeJudge,
    LabelledStep,
    VerdictSamples,
    as_batch,
    labelled_steps,
    sampled_verdicts,
    set_reward,
    verdict_score,
)
from perstep.models import readout_of

if TYPE_CHECKING:
    from perstep.engine import Engine


def gains(
    episodes: list[Episode],
    engine: "Engine",
    *,
    labels: Names = LABELS,
    verdict_samples: VerdictSamples = 4,
) -> tuple[list[Episode], Metrics]:
    """Sample scores for the best and worst step at each place of a task, rewarded by `gain_reward`.

    A label in [-1, 1] is the step's gain in the chance of success.
    """
    readout_of(engine, "gain")
    judge, places = GenerativeJudge(engine), dict[tuple[str, int], list[LabelledStep]]()
    for episode in episodes:
        for place, case in labelled_steps(judge, episode, labels):
            places.setdefault((task_name(episode), place), []).append(case)
    ranked = [sorted(rivals, key=lambda case: case[1]) for rivals in places.values()]
    cases = [case for rivals in ranked for case in (rivals[-1], rivals[0])]
    groups = sampled_verdicts(judge, cases, verdict_samples, engine.version)
    said = [[4 * verdict_score(judge, answer) for answer in group] for group in groups]
    for i, group in enumerate(groups):
        target, rival = (4 * min(1, max(-1, cases[j][1])) for j in (i, i ^ 1))
        for answer, score in zip(group, said[i], strict=True):
            set_reward(answer, gain_reward(score, target, said[i ^ 1], rival))
    return as_batch(groups, left_out=sum(max(0, len(rivals) - 2) for rivals in ranked))


def gain_reward(score: float, target: float, others: Sequence[float], rival: float) -> float:
    """1 - |p - g| / 8 + c |g - g'| / 8, on a scale of -4 to 4. Lee et al. 2025, PRInTS.

    c is the mean, over the scores given to the rival step, of 1 for the right order and else -1.
    """
    lead = math.copysign(1, target - rival)
    comparison = fmean(1 if lead * (score - other) > 0 else -1 for other in others)
    return 1 - abs(score - target) / 8 + comparison * abs(target - rival) / 8
