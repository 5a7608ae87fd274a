"""Estimators beside the true advantages: their correlation, and the error of their gradients."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from perstep.core.arrays import Floats
from perstep.credit.batch import Pool
from perstep.evaluate.bootstrap import percentiles

UPDATE = 16  # tasks in the update whose gradient is judged
DRAWS = 4000


class Estimate(NamedTuple):
    """What a method, or the truth, says about the audited episodes."""

    advantages: Floats  # a step; for the truth, two rows of independent estimates
    gradients: Floats  # a task and a direction
    cost: float = 1.0  # steps played, over the steps audited


class Measured(BaseModel):
    """A number and its 95% interval. None where it is undefined."""

    value: float | None
    interval: tuple[float | None, float | None]


class Ranked(BaseModel):
    """One method. The gradient's figures are relative to the length of the true gradient."""

    name: str
    correlation: Measured
    bias: Measured
    variance: Measured
    error: Measured
    cost: float
    worse_than_best: bool


def merged(methods: Mapping[str, Estimate]) -> tuple[dict[str, Estimate], dict[str, str]]:
    """Return the methods that gave credit of their own, and for each copy the name of its twin."""

    def shape(estimate: Estimate) -> Floats:
        return estimate.advantages / math.sqrt(np.mean(estimate.advantages**2)) * estimate.cost

    distinct: dict[str, Estimate] = {}
    same = {}
    for name, estimate in methods.items():
        if estimate.advantages.any():
            twins = [
                n for n, e in distinct.items() if np.allclose(shape(e), shape(estimate), atol=1e-3)
            ]
            if twins:
                same[name] = twins[0]
            else:
                distinct[name] = estimate
    return distinct, same


def rank(methods: Mapping[str, Estimate], truth: Estimate, task: Pool) -> list[Ranked]:
    """Return the methods by their gradient's error, least first. Intervals resample tasks.

    The best of many is partly the luckiest, so the tests against it share one 2.5% (Bonferroni).
    """
    tasks = len(truth.gradients)
    drawn = np.random.default_rng(0).multinomial(tasks, [1 / tasks] * tasks, DRAWS)
    weights = np.vstack([np.ones(tasks), drawn]) / tasks
    found = {name: _figures(estimate, truth, task, weights) for name, estimate in methods.items()}
    errors = {name: np.nan_to_num(figures["error"], nan=1e300) for name, figures in found.items()}
    order = sorted(methods, key=lambda name: errors[name][0])
    level = 0.025 / max(len(order) - 1, 1)
    return [
        Ranked(
            name=name,
            cost=methods[name].cost,
            worse_than_best=np.quantile((errors[name] - errors[order[0]])[1:], level) > 0,
            **{key: _measured(values) for key, values in found[name].items()},
        )
        for name in order
    ]


def ceiling(truth: Estimate) -> float:
    """Return how well a perfect estimator can correlate with a noisy truth: sqrt(2r / (1 + r))."""
    first, second = truth.advantages
    r = max(0.0, float(first @ second) / math.sqrt((first @ first) * (second @ second) or 1))
    return math.sqrt(2 * r / (1 + r))


def _figures(method: Estimate, truth: Estimate, task: Pool, weights: Floats) -> dict[str, Floats]:
    """Return each figure under each weighting of the tasks.

    Advantages are first scaled by c = E[A*²] / E[A A*], which is 1 for an unbiased estimator, since
    a method's scale is only a learning rate. With g and g* a task's gradients and d = c g - g*:

        bias² = |E d|²      variance = cost Var(c g) / UPDATE      error² = bias² + variance

    |E d|² is estimated from pairs of different tasks, so that noise does not pass for bias.
    """

    def mean(x: Floats) -> Floats:
        return weights @ np.bincount(task, x) / (weights @ np.bincount(task))

    def between(x: Floats, y: Floats) -> Floats:
        products, distinct = x @ y.T, 1 - np.square(weights).sum(1)
        np.fill_diagonal(products, 0)
        total: Floats = ((weights @ products) * weights).sum(1) / distinct
        return total

    a, true = method.advantages, truth.advantages.mean(0)
    g, h = method.gradients, truth.gradients
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = (mean(a * a) - mean(a) ** 2) * (mean(true * true) - mean(true) ** 2)
        correlation = (mean(a * true) - mean(a) * mean(true)) / np.sqrt(spread)
        c = mean(truth.advantages.prod(0)) / mean(a * true)
        c[~(np.isfinite(c) & (c > 0))] = np.nan  # it points the wrong way, or nowhere
        size = np.square(h.mean(0)).sum()
        bias = np.maximum(c**2 * between(g, g) - 2 * c * between(g, h) + between(h, h), 0) / size
        noise = c**2 * (weights @ np.square(g).sum(1) - between(g, g)) / size
    variance = method.cost * np.maximum(noise, 0) / UPDATE
    return {
        "correlation": correlation,
        "bias": np.sqrt(bias),
        "variance": variance,
        "error": np.sqrt(bias + variance),
    }


def _measured(values: Floats) -> Measured:
    """The first value is the sample's own, and the rest are from resampling."""
    numbers = values[0], *percentiles(values[1:][np.isfinite(values[1:])])
    value, low, high = (float(number) if math.isfinite(number) else None for number in numbers)
    return Measured(value=value, interval=(low, high))
