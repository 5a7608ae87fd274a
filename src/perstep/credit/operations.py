"""The operations that estimators are made of. All take and return one float64 a step."""

from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from perstep.credit.batch import Batch, Flags, Floats, Pool

Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Singleton: TypeAlias = Literal["zero", "keep"]

ROUNDING = 1e-12  # a difference this small, relative to the values, is arithmetic and not signal


def discount(x: Floats, gamma: float, batch: Batch) -> Floats:
    """Sum to the end of each episode: y_t = x_t + gamma y_(t+1)."""
    return carry(x[::-1], np.where(batch.last, 0.0, gamma)[::-1])[::-1]


def carry(x: Floats, weight: Floats) -> Floats:
    """Pass values on along the rows: y_t = x_t + weight_t y_(t-1)."""
    y, previous = [], 0.0
    for value, share in zip(x.tolist(), weight.tolist(), strict=True):
        y.append(previous := value + share * previous)
    return np.array(y, dtype=np.float64)


def normalise(
    x: Floats,
    pool: Pool,
    counted: Flags | None = None,
    *,
    scale: bool = False,
    eps: float = 1e-6,
    leave_one_out: bool = False,
    singleton: Singleton = "zero",
) -> Floats:
    """Compare each value with its pool: x - mean, or with `scale` (x - mean) / (sd + eps).

    Only `counted` rows enter the statistics. `leave_one_out` takes the mean of the others, but sd
    (with n - 1) is always the whole pool's, since the others may all be equal. A pool of equal
    values gives exactly 0. So does a pool of one, unless `singleton` is "keep": mean 0 and sd 1.
    """
    weight = np.ones(len(x)) if counted is None else counted.astype(np.float64)
    n = total(weight, pool)
    centred = denoise(x - total(weight * x, pool) / n, total(weight * np.abs(x), pool) / n)
    sd = np.sqrt(total(weight * centred**2, pool) / np.maximum(n - 1, 1))
    if leave_one_out:
        centred *= n / np.maximum(n - 1, 1)
    if singleton == "keep":
        centred, sd = np.where(n == 1, x, centred), np.where(n == 1, 1.0, sd)
    return centred / np.where(sd > 0, sd + eps, 1.0) if scale else centred


def total(x: Floats, pool: Pool) -> Floats:
    """Give each row the sum over its pool."""
    return np.bincount(pool, x)[pool].astype(np.float64)


def denoise(difference: Floats, size: Floats) -> Floats:
    """Set to 0 the differences that rounding alone explains, among values of this size."""
    return np.where(np.abs(difference) <= ROUNDING * size, 0.0, difference)
