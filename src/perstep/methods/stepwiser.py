"""StepWiser: a generative reward model whose verdicts are trained by a policy gradient."""

import numpy as np

from perstep import Episode
from perstep.core import LABELS, Metrics, Names
from perstep.engine import Engine
from perstep.judges import (
    GenerativeJudge,
    VerdictSamples,
    as_batch,
    labelled_steps,
    sampled_verdicts,
    set_reward,
    verdict_score,
)
from perstep.models import readout_of


def verdicts(
    episodes: list[Episode],
    engine: Engine,
    *,
    labels: Names = LABELS,
    verdict_samples: VerdictSamples = 4,
) -> tuple[list[Episode], Metrics]:
    """Sample verdicts on as many good steps as bad. One that matches the label earns 1.

    Xiong et al. 2025, StepWiser. A batch that has one class alone teaches nothing.
    """
    readout_of(engine, "verdict")
    judge, rng = GenerativeJudge(engine), np.random.default_rng(engine.version)
    found = [case for episode in episodes for _, case in labelled_steps(judge, episode, labels)]
    good, bad = ([c for c in found if (c[1] >= 0) == side] for side in (True, False))
    size = min(len(good), len(bad))
    cases = [side[i] for side in (good, bad) for i in rng.permutation(len(side))[:size]]
    groups = sampled_verdicts(judge, cases, verdict_samples, engine.version)
    for (_, label), group in zip(cases, groups, strict=True):
        for answer in group:
            set_reward(answer, float((verdict_score(judge, answer) > 0) == (label >= 0)))
    return as_batch(groups, left_out=len(found) - len(cases))
