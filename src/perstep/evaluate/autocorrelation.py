"""Testing a turn-level correlation when neighbouring turns are alike.

It follows the authors' code, ferdinandschessl-boop/autocorrelation-correction.
"""

import math

import numpy as np
from pydantic import BaseModel

from perstep.core.errors import InputError
from perstep.evaluate import bootstrap
from perstep.evaluate.intervals import Floats, Interval, Ints

FEWEST_TURNS = 20


class TurnTest(BaseModel):
    """Pearson's r over turns. `p` is the larger of the corrected and the bootstrap p."""

    r: float
    r_interval: Interval
    p: float
    p_naive: float
    p_corrected: float
    p_bootstrap: float
    autocorrelation: float
    steps: int
    effective_steps: float
    skipped: int


def turn_test(metric: Floats, label: Floats, episode: Ints, task: Ints, seed: int = 0) -> TurnTest:
    """Correlate a metric with a 0 or 1 label. Turns are in order; one with NaN is skipped."""
    known = ~np.isnan(metric + label)
    metric, label, episode = metric[known], label[known], episode[known]
    tasks, task = np.unique(task[known], return_inverse=True)
    if len(tasks) < 2 or len(metric) < FEWEST_TURNS:
        raise InputError(
            f"the turn test needs {FEWEST_TURNS} steps, from 2 tasks or more, that have both a "
            f"metric and a truth; the log has {len(metric)}, from {len(tasks)}"
        )
    if not (np.ptp(metric) and np.ptp(label)):
        raise InputError("the turn test needs a metric and a truth that both vary")
    x, y = _standard(metric), _standard(label)
    moments = np.stack([np.bincount(task, v) for v in (x**0, x, y, x * x, y * y, x * y)], axis=1)

    def correlation(drawn: Ints) -> float:
        return _pearson(np.bincount(drawn, minlength=len(tasks)).astype(float) @ moments)

    r, rhos = correlation(np.arange(len(tasks))), lag_one(x, episode)
    size = effective_size(len(x), float(rhos.mean()), len(rhos))
    draws = bootstrap.resample(correlation, len(tasks), seed=seed)
    p_bootstrap = min(1.0, 2 * float(np.mean(draws * r <= 0)))
    return TurnTest(
        r=r,
        r_interval=bootstrap.percentiles(draws),
        p=max(p_value(r, size), p_bootstrap),
        p_naive=p_value(r, len(x)),
        p_corrected=p_value(r, size),
        p_bootstrap=p_bootstrap,
        autocorrelation=float(rhos.mean()),
        steps=len(x),
        effective_steps=size,
        skipped=len(known) - len(x),
    )


def lag_one(values: Floats, episode: Ints) -> Floats:
    """Each episode's mean product of neighbouring deviations, over its variance.

    An episode that is constant or has under 4 values gives 0.
    """
    _, first, episode = np.unique(episode, return_index=True, return_inverse=True)
    sizes, shifted = np.bincount(episode), values - values[first][episode]  # a constant becomes 0
    deviation = shifted - (np.bincount(episode, shifted) / sizes)[episode]
    products = deviation[1:] * deviation[:-1] * (episode[1:] == episode[:-1])
    covariance = np.bincount(episode[1:], products, len(sizes)) / np.maximum(sizes - 1, 1)
    variance = np.bincount(episode, deviation**2) / sizes
    rho = np.zeros(len(sizes))
    np.divide(covariance, variance, out=rho, where=(sizes >= 4) & (variance > 0))
    return rho


def effective_size(turns: int, rho: float, episodes: int) -> float:
    """Chelton's n (1 - rho) / (1 + rho), with |rho| up to 0.99, and no fewer than the episodes."""
    rho = min(0.99, max(-0.99, rho))
    return max(episodes, turns * (1 - rho) / (1 + rho))


def p_value(r: float, size: float) -> float:
    """The two-sided p of t = r sqrt(df / (1 - r²)), with df = max(2, size - 2)."""
    from scipy.special import stdtr

    df = max(2, size - 2)
    return float(2 * stdtr(df, -abs(r) * math.sqrt(df / (1 - r**2)))) if abs(r) < 1 else 0.0


def _standard(values: Floats) -> Floats:
    scaled: Floats = values / abs(values).max()  # so that no square overflows
    return (scaled - float(scaled.mean())) / float(scaled.std())


def _pearson(moments: Floats) -> float:
    """Return r from the sums of 1, x, y, x², y² and xy: NaN if too few, and 0 if constant."""
    if moments[0] < FEWEST_TURNS:
        return math.nan
    _, x, y, xx, yy, xy = (moments / moments[0]).tolist()
    if min(xx - x * x, yy - y * y) < 1e-12:
        return 0.0
    return float(np.clip((xy - x * y) / math.sqrt((xx - x * x) * (yy - y * y)), -1, 1))
