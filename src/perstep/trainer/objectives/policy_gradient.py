"""The policy gradient, and the terms that regularise it."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

from perstep.core.data import Data
from perstep.core.episode import Episode, Step, Tokens
from perstep.core.errors import InputError
from perstep.core.steps import is_choice
from perstep.credit.operations import Positive
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.trainer.objectives import formulas
from perstep.trainer.objectives.base import Loss, Measured
from perstep.trainer.objectives.formulas import Aggregation, Divergence
from perstep.trainer.objectives.loss_mask import LossMask, Unit
from perstep.trainer.objectives.ratios import Ratios

_Updates: TypeAlias = Annotated[int, Field(ge=1)]
_Level: TypeAlias = Literal["none", Unit]


def policy_gradient(
    data: Data,
    engine: Engine,
    *,
    ratio: Unit = "token",
    clip_low: Positive = 0.2,
    clip_high: Positive = 0.2,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
    agg: Aggregation = "token-mean",
    scale: Positive | None = None,
    normalize_advantages: bool = True,
    tis_level: _Level = "none",
    tis_cap: Positive = 2.0,
    tis_normalize: bool = False,
) -> Loss:
    """The clipped policy gradient, with one ratio for each token, turn or episode."""
    batch = LossMask(data.episodes, engine, agg, scale, scored=_in_credited(data.episodes))
    ratios = Ratios(batch, engine, ratio)
    terms = _terms(batch, ratios, normalize_advantages, clip_low, clip_high)

    def loss(scores: Scores) -> tuple[Tensor, Tensor]:
        return formulas.clipped_loss(*terms(scores), dual_clip)

    return _corrected(loss, batch, ratios, tis_level, tis_cap, tis_normalize)


def cispo(
    data: Data,
    engine: Engine,
    *,
    ratio: Unit = "token",
    clip_low: Positive = 1.0,
    clip_high: Positive = 0.2,
    agg: Aggregation = "token-mean",
    scale: Positive | None = None,
    normalize_advantages: bool = True,
    tis_level: _Level = "none",
    tis_cap: Positive = 2.0,
    tis_normalize: bool = False,
) -> Loss:
    """Clip a token's weight and not its gradient, so every token learns. MiniMax 2025, CISPO."""
    batch = LossMask(data.episodes, engine, agg, scale, scored=_in_credited(data.episodes))
    ratios = Ratios(batch, engine, ratio)
    terms = _terms(batch, ratios, normalize_advantages, clip_low, clip_high)

    def loss(scores: Scores) -> tuple[Tensor, Tensor]:
        return formulas.cispo_loss(scores.logprobs, *terms(scores))

    return _corrected(loss, batch, ratios, tis_level, tis_cap, tis_normalize)


def entropy(
    data: Data,
    engine: Engine,
    *,
    explore: Literal["choices", "all"] = "choices",
    explore_updates: _Updates = 100,
    agg: Aggregation = "token-mean",
    scale: Positive | None = None,
) -> Loss:
    """Reward entropy as a fraction of its maximum: -H / log(number of allowed tokens).

    Free text gets no bonus unless `explore` is "all", as it is once `entropy` is set: most of a
    vocabulary is gibberish, and that is where the bonus would move the probability.
    """
    batch = LossMask(
        data.episodes,
        engine,
        agg,
        scale,
        scored=lambda e, step: explore == "all" or _chose(e, step),
    )
    strength = fading(engine.version, explore_updates)
    vocabulary = getattr(engine.network.config, "vocab_size", math.inf)  # a Gaussian has no most
    options = batch.column(
        lambda _, tokens, i: len(tokens.allowed[i] if tokens.allowed else ()) or vocabulary
    )

    def share(scores: Scores) -> Measured:
        fraction = scores.entropy / options[scores.places].log()
        return -strength * batch.aggregate(fraction, scores.places), {}

    return Loss(batch.requests, share, regularizes=True)


def barrier(
    data: Data,
    engine: Engine,
    *,
    explore_updates: _Updates = 100,
    agg: Aggregation = "token-mean",
    scale: Positive | None = None,
) -> Loss:
    """Keep every choice alive: -mean log p over the allowed tokens. Free text is left alone.

    Entropy's pull on a choice vanishes with its probability, so it cannot revive one that was
    ruled out too early. This pull stays. Agarwal et al. 2021, the log barrier.
    """
    batch = LossMask(data.episodes, engine, agg, scale, scored=_chose)
    strength = fading(engine.version, explore_updates)

    def share(scores: Scores) -> Measured:
        return -strength * batch.aggregate(scores.mean_logprob, scores.places), {}

    return Loss(batch.requests, share, regularizes=True)


def kl(
    data: Data,
    engine: Engine,
    *,
    kl_estimator: Divergence = "k3",
    agg: Aggregation = "token-mean",
    scale: Positive | None = None,
) -> Loss:
    """Penalise the divergence from the starting policy."""
    batch = LossMask(data.episodes, engine, agg, scale)
    with engine.at_start():
        start = engine.scorer.logprobs(batch.requests)

    def share(scores: Scores) -> Measured:
        estimates = formulas.divergence(scores.logprobs, start[scores.places], kl_estimator)
        return batch.aggregate(estimates, scores.places), {"kl": batch.share(estimates)}

    return Loss(batch.requests, share, regularizes=True)


def fading(done: int, updates: int) -> float:
    """Fall linearly from 1 to a floor of 1/10: exploring pays early, and costs successes late."""
    return max(0.1, 1 - done / updates)


def _chose(_: Episode, step: Step) -> bool:
    return is_choice(step)


def _in_credited(episodes: list[Episode]) -> Callable[[Episode, Step], bool]:
    """Return what says whether a step's episode has any advantage, and with that any gradient."""

    def has_credit(step: Step) -> bool:
        return any((step.tokens and step.tokens.advantages) or [step.advantage])

    credited = {id(e) for e in episodes if any(s.train and has_credit(s) for s in e.own_steps)}
    return lambda episode, _: id(episode) in credited


def _terms(
    batch: LossMask, ratios: Ratios, normalize: bool, low: float, high: float
) -> Callable[[Scores], tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Return what gives a pack's ratios, advantages, and lower and upper clip widths."""
    advantages, widths = advantages_of(batch, normalize), batch.column(_clip_scale)

    def terms(scores: Scores) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        width = widths[scores.places]
        return ratios(scores), advantages[scores.places], low * width, high * width

    return terms


def _corrected(
    loss: Callable[[Scores], tuple[Tensor, Tensor]],
    batch: LossMask,
    ratios: Ratios,
    level: _Level,
    cap: float,
    normalize: bool,
) -> Loss:
    """Aggregate a loss, under truncated weights for a sampler that differs from the learner."""
    weights = torch.ones_like(ratios.sampled)
    if level != "none":
        weights = formulas.importance_weights(ratios.rebase(), batch.units(level), cap, normalize)

    def share(scores: Scores) -> Measured:
        values, clipped = loss(scores)
        gap = (scores.logprobs.detach() - ratios.sampled[scores.places]).abs().nan_to_num()
        metrics = {"clip_fraction": batch.share(clipped), "logprob_gap": batch.share(gap)}
        return batch.aggregate(weights[scores.places] * values, scores.places), metrics

    return Loss(batch.requests, share, ratios.moved)


def advantages_of(batch: LossMask, normalize: bool) -> Tensor:
    """Dividing by the root mean square frees other objectives' weights from the rewards' scale.

    Episodes without credit have no part in it. Otherwise the few groups that still differ, once a
    task is nearly solved, would be scaled up into whole steps of noise.
    """
    values = batch.column(
        lambda step, tokens, i: tokens.advantages[i] if tokens.advantages else step.advantage or 0
    )
    if (size := values.square().mean().sqrt()).isinf():
        raise InputError("the advantages are too large for float32: scale the rewards down")
    return values / size.clamp(min=1e-6) if normalize else values


def _clip_scale(step: Step, tokens: Tokens, i: int) -> float:
    scale = step.meta.get("clip_scale", 1)
    if not isinstance(scale, int | float) or not scale >= 0:
        raise InputError(f"a step's clip_scale must be a number of 0 or more, not {scale!r:.60}")
    return scale
