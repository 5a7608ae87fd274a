"""The formulas of reward models and preferences, as pure functions of tensors."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid

Variant: TypeAlias = Literal["sigmoid", "hinge", "ipo", "robust"]

_FLAT = 1e-2  # added to a variance: a head starts at zero, where no correlation is defined


def pair_loss(
    margin: Tensor, beta: float = 1.0, variant: Variant = "sigmoid", smoothing: float = 0.0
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
