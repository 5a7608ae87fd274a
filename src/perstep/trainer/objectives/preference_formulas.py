"""The formulas of reward models and preferences, as pure functions of tensors."""

import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid

Variant: TypeAlias = Literal["sigmoid", "hinge", "ipo", "robust"]

_FLAT = 1e-2  # added to a variance: a head starts at zero, where no correlation is defined


def pair_loss(
    margin: Tensor, beta: float = 1.0, variant: Variant = "sigmoid", smoothing: float | Tensor = 0.0
) -> Tensor:
    """Return each pair's loss, from x, the better side's lead. Rafailov et al. 2023, DPO.

    With e the chance that a pair is the wrong way round, and s the logistic function:
    sigmoid = -(1 - e) log s(beta x) - e log s(-beta x), hinge = max(0, 1 - beta x),
    ipo = (x - 1 / (2 beta))², robust = (-(1 - e) log s(beta x) + e log s(-beta x)) / (1 - 2 e).
    """
    right, wrong = -logsigmoid(beta * margin), -logsigmoid(-beta * margin)
    match variant:
        case "sigmoid":
            return (1 - smoothing) * right + smoothing * wrong
        case "hinge":
            return (1 - beta * margin).relu()
        case "ipo":
            return (margin - 1 / (2 * beta)).square()
        case "robust":
            return ((1 - smoothing) * right - smoothing * wrong) / (1 - 2 * smoothing)


def clipped(log_ratio: Tensor, clip: float | None) -> Tensor:
    """Return log clip(p / p_ref, 1 - clip, 1 + clip)."""
    return log_ratio.clamp(math.log1p(-clip), math.log1p(clip)) if clip else log_ratio


def unpaired_loss(
    ratio: Tensor, good: Tensor, level: Tensor, beta: float, good_weight: float, bad_weight: float
) -> Tensor:
    """Return w (1 - s(±beta (D - z))), + for a good example. Ethayarajh et al. 2024, KTO.

    z = max(0, level), with no gradient, is what D comes to for a reply to another prompt.
    """
    lead = beta * (ratio - level.detach().clamp(min=0))
    return torch.where(good, good_weight * (-lead).sigmoid(), bad_weight * lead.sigmoid())


def stressed(logprobs: Tensor, ratios: Tensor, rewards: Tensor, focus: float) -> Tensor:
    """Return a reply's log-prob as a winner and as a loser. Xu et al. 2025, Full-Step-DPO.

    That is Σ log p s(∓g) softmax(±focus r), where g is a token's log-ratio, with no gradient, and r
    its step's reward. So a winner's best steps and a loser's worst ones count most.
    """
    sign = logprobs.new_tensor([[1], [-1]])
    return (
        logprobs * (-sign * ratios.detach()).sigmoid() * (sign * focus * rewards).softmax(1)
    ).sum(1)


def correlation(lengths: Tensor, scores: Tensor) -> Tensor:
    """Return Pearson's correlation, which fades to 0 as either side becomes constant."""
    a, b = lengths - lengths.mean(), scores - scores.mean()
    return (a * b).mean() / ((a.square().mean() + _FLAT) * (b.square().mean() + _FLAT)).sqrt()


def length_loss(lengths: Tensor, quality: Tensor, length: Tensor) -> Tensor:
    """Return 1 - corr(L, r_L) + |corr(L, r_Q)| + |corr(L, r_Q + r_L)|. Chen et al. 2024, ODIN."""
    free = torch.stack([correlation(lengths, quality), correlation(lengths, quality + length)])
    return 1 - correlation(lengths, length) + free.abs().sum()


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """Return |cos| of the angle between two heads' weights."""
    return cosine_similarity(first, second, dim=0).abs()
