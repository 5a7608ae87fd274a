"""Objectives on D, the log-ratio of a model to its reference: for implicit rewards, and DPO."""

from collections.abc import Callable
from typing import Annotated, Literal, TypeAlias

from pydantic import Field
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from perstep.engine.core import Engine
from perstep.episode import Episode
from perstep.judges.learned.outputs import likelihood, reference_logprobs
from perstep.learn.examples import Examples
from perstep.learn.labels import Level, succeeded
from perstep.learn.objectives import Loss
from perstep.learn.preference import Variant, pair_loss
from perstep.learn.whole import Measured, Whole, sums
from perstep.steps import LABELS, Names

_Beta: TypeAlias = Annotated[float, Field(gt=0)]


def implicit(episodes: list[Episode], engine: Engine, *, beta: _Beta = 0.05) -> Loss:
    """The cross-entropy of sigmoid(beta D) against success. Yuan et al. 2024, Implicit PRM."""
    examples = Examples(engine)
    known = [e for e in episodes if succeeded(e) is not None]
    won = examples.column(bool(succeeded(e)) for e in known if examples.add_episode(e) is not None)

    def loss(ratios: Tensor, logprobs: Tensor) -> Measured:
        return binary_cross_entropy_with_logits(beta * ratios, won), {}

    return examples.counted(_on_ratios(examples, engine, loss), len(won))


def dpo(
    episodes: list[Episode],
    engine: Engine,
    *,
    beta: _Beta = 0.1,
    dpo_variant: Variant = "sigmoid",
    dpo_average: Literal["none", "token", "step"] = "none",
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0,
    chosen_nll: Annotated[float, Field(ge=0)] = 0.0,
    pair_level: Level = "episode",
    labels: Names = LABELS,
) -> Loss:
    """The mean of `pair_loss` at x = D(better) - D(worse). Rafailov et al. 2023, DPO.

    D may be averaged over tokens, as it is for IPO, or over steps, as in iStar. `chosen_nll`
    weighs the better sides' mean negative log-likelihood of a token.
    """
    examples = Examples(engine)
    better, worse = examples.add_pairs(episodes, pair_level, labels)
    tokens, steps = map(examples.column, (examples.token_counts, examples.step_counts))
    sizes = {"none": tokens.new_ones(()), "token": tokens, "step": steps}
    size = sizes["token" if dpo_variant == "ipo" else dpo_average]

    def loss(ratios: Tensor, logprobs: Tensor) -> Measured:
        scores = ratios / size
        margin = scores.index_select(0, better) - scores.index_select(0, worse)
        nll = -logprobs.index_select(0, better).sum() / tokens[better].sum()
        total = pair_loss(margin, beta, dpo_variant, label_smoothing).mean() + chosen_nll * nll
        return total, {"pair_accuracy": (margin > 0).float().mean()}

    return examples.counted(_on_ratios(examples, engine, loss), len(better))


def _on_ratios(
    examples: Examples, engine: Engine, loss: Callable[[Tensor, Tensor], Measured]
) -> Loss:
    """Return a loss of each unit's D and its log-prob."""
    requests, sizes = list(map(likelihood, examples.steps)), examples.token_counts
    reference = reference_logprobs(engine, requests)

    def of_tokens(logprobs: Tensor) -> Measured:
        return loss(sums(logprobs - reference, sizes), sums(logprobs, sizes))

    return Whole(engine, requests, "logprobs", of_tokens).loss()
