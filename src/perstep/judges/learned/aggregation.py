"""From the scores of steps to one for an episode, and from those to one answer."""

import math
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Literal, TypeAlias, TypeVar

Aggregate: TypeAlias = Literal["min", "product", "last", "sum", "mean"]
_Answer = TypeVar("_Answer", bound=Hashable)


def aggregated(scores: Sequence[float], how: Aggregate) -> float:
    """Return one score for a solution's steps. A product of probabilities favours short ones."""
    match how:
        case "min":
            return min(scores)
        case "product":
            return math.prod(scores)
        case "last":
            return scores[-1]
        case "sum":
            return math.fsum(scores)
        case "mean":
            return fmean(scores)


def weighted_vote(answers: Sequence[_Answer], weights: Sequence[float]) -> _Answer:
    """Return the answer whose candidates weigh most in all. A tie goes to the one seen first."""
    totals: dict[_Answer, float] = {}
    for answer, weight in zip(answers, weights, strict=True):
        totals[answer] = totals.get(answer, 0.0) + weight
    return max(totals, key=totals.__getitem__)
