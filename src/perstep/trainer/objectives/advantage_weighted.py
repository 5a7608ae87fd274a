"""Imitating one's own steps, each by the exponential of its advantage."""

from typing import Annotated

from pydantic import Field

from perstep.core.data import Data
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.trainer.objectives.base import Loss, Measured
from perstep.trainer.objectives.loss_mask import LossMask


def weighted_likelihood(
    data: Data,
    engine: Engine,
    *,
    sharpness: Annotated[float, Field(ge=0)] = 1.0,
    critic_warm_up: Annotated[int, Field(ge=0)] = 4,
) -> Loss:
    """-Σ softmax(sharpness A) log p. For a denoising step, -log p is a squared error of the output.

    AC-Flow's critic weighting. For the first `critic_warm_up` updates, a step's `meta["warm_up"]`
    stands in for A.
    """
    batch, is_early = LossMask(data.episodes, engine), engine.version < critic_warm_up
    advantages = batch.column(
        lambda step, *_: step.meta.get("warm_up", step.advantage) if is_early else step.advantage
    )
    weights = (sharpness * advantages).softmax(0)

    def share(scores: Scores) -> Measured:
        return -(weights[scores.places] * scores.logprobs).sum(), {}

    return Loss(batch.requests, share)
