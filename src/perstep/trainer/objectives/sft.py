"""Supervised fine-tuning."""

from typing import Literal

from perstep.core.data import Data
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.models import reward_inputs
from perstep.trainer.objectives.base import Loss, Measured, reads
from perstep.trainer.objectives.encoded import EncodedBatch


@reads("examples")
def likelihood(
    data: Data,
    engine: Engine,
    *,
    likelihood_mean: Literal["token", "example"] = "token",
) -> Loss:
    """-Σ w log p / n over the tokens of the SFT examples' steps, each with its weight w.

    n counts those tokens. By example, it counts an example's own, and examples are averaged.
    """
    batch, weights = EncodedBatch(engine), list[list[float]]()
    for example in (example for example in data.examples if any(example.step_weights)):
        steps = zip(batch.inputs.of_steps(example.episode), example.step_weights, strict=True)
        if kept := [(tokens, weight) for tokens, weight in steps if tokens and weight]:
            batch.add(tokens for tokens, _ in kept)
            weights.append([weight for tokens, weight in kept for _ in tokens.action])
    total = sum(map(len, weights))
    shares = batch.column(
        weight / (total if likelihood_mean == "token" else len(unit) * len(weights))
        for unit in weights
        for weight in unit
    )

    def share(scores: Scores) -> Measured:
        nll = -scores.logprobs.sum() / max(1, total)
        return -(shares[scores.places] * scores.logprobs).sum(), {"nll": nll} if total else {}

    requests = list(map(reward_inputs.likelihood_request, batch.steps))
    return batch.counted(Loss(requests, share), len(requests))
