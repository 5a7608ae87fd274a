"""The formulas of distillation, as pure functions of a student's and a teacher's log-probs."""

import math

import torch
from torch import Tensor

_ALMOST_ALL = -1e-7  # the log of the most that the kept ids may hold


def with_rest(logprobs: Tensor) -> Tensor:
    """Add a column for all the ids that were not kept: log(1 - Σ p)."""
    kept = logprobs.logsumexp(-1, keepdim=True).clamp(max=_ALMOST_ALL)
    return torch.cat([logprobs, (-kept.expm1()).log()], -1)


def divergence(student: Tensor, teacher: Tensor, reverse: float) -> Tensor:
    """Return KL(T ‖ S) at `reverse` 0, and KL(S ‖ T) at 1. Hübotter et al. 2026, SDPO.

    At a between them it is (1 - a) KL(S ‖ M) + a KL(T ‖ M), with M = (1 - a) S + a T.
    """
    if reverse in (0, 1):
        return _kl(student, teacher) if reverse else _kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-reverse), teacher + math.log(reverse))
    return (1 - reverse) * _kl(student, mixture) + reverse * _kl(teacher, mixture)


def sampled_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Return sg(log S - log T) log S at a sampled token, whose mean gradient is KL(S ‖ T)'s."""
    return (student - teacher).detach() * student


def amplified(told: Tensor, control: Tensor, untold: Tensor, power: float) -> Tensor:
    """Return log(U (T / C)^power): the untold model, moved by what a comment adds to the control.

    A model that is criticised apologises and explains, whatever the criticism. That cancels if the
    control is an empty complaint. A power above 1 makes up for a model that heeds words too little.
    """
    return untold + power * (told - control)


def off_policy(student: Tensor, old: Tensor, cap: float = 2.0) -> Tensor:
    """Return sg(min(cap, S / old)), or 1 where the old log-prob is NaN."""
    return (student.detach() - old).nan_to_num().clamp(-20, 20).exp().clamp(max=cap)


def gated(student: Tensor, teacher: Tensor, direction: Tensor, sharpness: float) -> Tensor:
    """Return d sg(sigmoid(sharpness d g)) g, with g = log T - log S. ComputerSD.

    A judge's d = ±1 says which way a token moves, and the teacher's agreement how far.
    """
    gap = teacher - student
    return direction * (sharpness * direction * gap).detach().sigmoid() * gap


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(-1)
