"""Resampling whole clusters (tasks or conversations), never the turns inside them."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from perstep.evaluate.intervals import Floats, Interval, Ints

Statistic: TypeAlias = Callable[[Ints], float]
"""The indices of the clusters drawn, with repeats, to a number: NaN where it is undefined."""


def resample(statistic: Statistic, clusters: int, *, draws: int = 2000, seed: int = 0) -> Floats:
    """Return the statistic on each of `draws` resamplings of the clusters, less those with NaN."""
    rng = np.random.default_rng(seed)
    drawn = (rng.integers(clusters, size=clusters, dtype=np.intp) for _ in range(draws))
    values = np.fromiter(map(statistic, drawn if clusters else ()), np.float64)
    return values[~np.isnan(values)]


def percentiles(values: Floats) -> Interval:
    """Return the range of the middle 95%, which is NaN to NaN if there are no values."""
    low, high = np.percentile(values, [2.5, 97.5]) if values.size else (math.nan, math.nan)
    return float(low), float(high)


def interval(statistic: Statistic, clusters: int, *, draws: int = 2000, seed: int = 0) -> Interval:
    """Return the 95% percentile interval, which is NaN to NaN if the statistic is never defined."""
    return percentiles(resample(statistic, clusters, draws=draws, seed=seed))
