"""The operations that estimators are made of. All take and return one float64 a row."""

from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from perstep.core.arrays import Flags, Floats
from perstep.credit.batch import Batch, Pool

Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1)]
NonNegative: TypeAlias = Annotated[float, Field(ge=0)]
Positive: TypeAlias = Annotated[float, Field(gt=0)]
Singleton: TypeAlias = Literal["zero", "keep"]

ROUNDING = 1e-12  # a difference this small, relative to the values, is arithmetic and not signal


def discount(x: Floats, gamma: float, batch: Batch) -> Floats:
    """Sum to the end of each episode: y_t = x_t + gamma y_(t+1)."""
    return to_go(x, gamma, batch.last)


def to_go(x: Floats, gamma: float, last: Flags) -> Floats:
    """Sum, with a discount, to the next row that is marked `last`."""
    return carry(x[::-1], np.where(last, 0.0, gamma)[::-1])[::-1]


def carry(x: Floats, weight: Floats) -> Floats:
    """Pass values on along the rows: y_t = x_t + weight_t y_(t-1)."""
    y, previous = [], 0.0
    for value, share in zip(x.tolist(), weight.tolist(), strict=True):
        y.append(previous := value + share * previous)
    return np.array(y, dtype=np.float64)


def gae(reward: Floats, value: Floats, last: Flags, gamma: float, lam: float) -> Floats:
    """A_t = r_t + gamma V_(t+1) - V_t + gamma lam A_(t+1). Past a `last` row, both are 0."""
    error = reward + gamma * np.where(last, 0.0, np.roll(value, -1)) - value
    return to_go(denoise(error, np.abs(reward) + np.abs(value)), gamma * lam, last)


def normalise(
    x: Floats,
    pool: Pool,
    counted: Flags | Floats | None = None,
    *,
    against: Floats | None = None,
    scale: bool = False,
    eps: float = 1e-6,
    ddof: int = 1,
    floor: float = 0.0,
    variance_eps: float = 0.0,
    leave_one_out: bool = False,
    singleton: Singleton = "zero",
) -> Floats:
    """Compare each value with its pool: x - mean, or with `scale` (x - mean) / (sd + eps).

    The statistics are those of x, or of `against`, with each row as often as it is `counted`.
    sd is sqrt(variance + variance_eps), with n - ddof, and at least `floor`. `leave_one_out` takes
    the mean of the others, but sd is always the whole pool's, since the others may all be equal.

    A pool of equal values gives exactly 0. So does a pool of one, unless `singleton` is "keep":
    mean 0 and sd 1.
    """
    sample = x if against is None else against
    weight = np.ones(len(x)) if counted is None else counted.astype(np.float64)
    n = total(weight, pool)
    centre, size = mean(sample, pool, weight), mean(np.abs(sample), pool, weight)
    variance = total(weight * denoise(sample - centre, size) ** 2, pool) / np.maximum(n - ddof, 1)
    centred = denoise(x - centre, size) * (n / np.maximum(n - 1, 1) if leave_one_out else 1)
    centred = np.where(n > 1, centred, x if singleton == "keep" else 0.0)
    sd = np.where(n > 1, np.maximum(np.sqrt(variance + variance_eps), floor), 1.0)
    return centred / np.where(sd > 0, sd + eps, 1.0) if scale else centred


def among_episodes(
    x: Floats, batch: Batch, *, scale: bool = True, eps: float = 1e-6, singleton: Singleton = "zero"
) -> Floats:
    """Compare a number of each episode with those of its group, as GRPO does with the return."""
    counted = batch.once(batch.group)
    return normalise(x, batch.group, counted, scale=scale, eps=eps, singleton=singleton)


def standardise(x: Floats, pool: Pool, counted: Flags | None = None) -> Floats:
    """Return (x - mean) / (sqrt(variance + 1e-8) + 1e-6), the variance with n, not n - 1."""
    return normalise(x, pool, counted, scale=True, ddof=0, variance_eps=1e-8)


def whitened(x: Floats, pool: Pool, counted: Flags | Floats | None = None) -> Floats:
    """Return (x - mean) / sqrt(variance + 1e-8), as verl does over a batch."""
    return normalise(x, pool, counted, scale=True, eps=0, variance_eps=1e-8)


def total(x: Floats, pool: Pool) -> Floats:
    """Give each row the sum over its pool."""
    return np.bincount(pool, x)[pool].astype(np.float64)


def mean(x: Floats, pool: Pool, counted: Flags | Floats | None = None) -> Floats:
    """Give each row the mean of its pool's `counted` rows, or 0 if there are none."""
    weight = np.ones(len(x)) if counted is None else counted.astype(np.float64)
    n = total(weight, pool)
    return total(weight * x, pool) / np.where(n > 0, n, 1.0)


def median(x: Floats, pool: Pool, counted: Flags) -> Floats:
    """Give each row the lower median of its pool's `counted` rows, of which each has some."""
    sizes = np.bincount(pool[counted])
    ordered = x[counted][np.lexsort((x[counted], pool[counted]))]
    return ordered[np.cumsum(sizes) - sizes + (sizes - 1) // 2][pool]


def highest(x: Floats, pool: Pool) -> Floats:
    """Give each row the maximum of its pool."""
    best = np.full(pool.max(initial=0) + 1, -np.inf)
    np.maximum.at(best, pool, x)
    return best[pool]


def softmax(x: Floats, pool: Pool) -> Floats:
    """Return shares in proportion to exp(x) that sum to 1 in each pool."""
    weight = np.exp(x - highest(x, pool))
    return weight / total(weight, pool)


def members(pool: Pool) -> list[Pool]:
    """Return the rows of each pool."""
    return np.split(np.argsort(pool, kind="stable"), np.cumsum(np.bincount(pool)))[:-1]


def denoise(difference: Floats, size: Floats) -> Floats:
    """Set to 0 the differences that rounding alone explains, among values of this size."""
    return np.where(np.abs(difference) <= ROUNDING * size, 0.0, difference)
