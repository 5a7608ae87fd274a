"""Learning to write what was marked as worth writing."""

from typing import Literal

from perstep.core.episode import Episode
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.models import reward_inputs
from perstep.trainer.objectives.base import Loss, Measured
from perstep.trainer.objectives.encoded import EncodedBatch
from perstep.transforms.lessons import weight_of


def likelihood(
    episodes: list[Episode],
    engine: Engine,
    *,
    likelihood_mean: Literal["token", "example"] = "token",
) -> Loss:
    """-Σ w log p / n over the tokens of the steps that have a weight w. The rest is context.

    n counts those tokens. By example, it counts an episode's own, and episodes are averaged.
    """
    examples, weights = EncodedBatch(engine), list[list[float]]()
    for episode in episodes:
        given = [0.0] * episode.shared + list(map(weight_of, episode.own_steps))
        encoded = zip(examples.inputs.of_steps(episode), given, strict=True) if any(given) else ()
        if kept := [(tokens, weight) for tokens, weight in encoded if tokens and weight]:
            examples.add(tokens for tokens, _ in kept)
            weights.append([weight for tokens, weight in kept for _ in tokens.action])
    total = sum(map(len, weights))
    shares = examples.column(
        weight / (total if likelihood_mean == "token" else len(unit) * len(weights))
        for unit in weights
        for weight in unit
    )

    def share(scores: Scores) -> Measured:
        nll = -scores.logprobs.sum() / max(1, total)
        return -(shares[scores.places] * scores.logprobs).sum(), {"nll": nll} if total else {}

    requests = list(map(reward_inputs.likelihood, examples.steps))
    return examples.counted(Loss(requests, share), len(requests))
