"""Noticing that a policy pleases a judge more and more, and does its task no better."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perstep.core.errors import log

WINDOW = 40  # the updates that are looked at
FEWEST = 12
SURE = 8.0  # a trend this far from chance is rare, even when one looks after every update
SOLVED = 0.9  # above this rate of success, the outcome has little room to rise


def watch(rows: Sequence[Mapping[str, Any]], sources: Sequence[str]) -> None:
    """Warn of each judge that the policy seems to exploit."""
    for source in (source for source in sources if is_hacked(rows, f"{source}_mean")):
        log.warning(
            "Update %d: the scores from " + source.replace("%", "%%") + " have risen lately, and "
            "the outcome has not. The policy may be exploiting that judge: read some episodes.",
            rows[-1]["update"],
        )  # once a judge


def is_hacked(rows: Sequence[Mapping[str, Any]], key: str) -> bool:
    """Say whether `key` has clearly risen of late, and neither success nor the return has."""
    recent = _series(rows[-WINDOW:], "success")
    if trend(_series(rows[-WINDOW:], key)) < SURE or (recent and fmean(recent) > SOLVED):
        return False
    outcomes = [_series(rows[-WINDOW:], name) for name in ("success", "score")]
    return max(map(len, outcomes)) >= FEWEST and max(map(trend, outcomes)) < 0.5


def trend(values: Sequence[float]) -> float:
    """Return the slope of the values against time, in standard errors.

    The noise is what a cubic leaves, since learning curves bend. Its variance is raised by
    (1 + a) / (1 - a), where a is the correlation of neighbouring residuals.
    """
    if len(values) < FEWEST or math.isclose(min(values), max(values), abs_tol=1e-12):
        return 0.0
    time, y = np.linspace(-1, 1, len(values)), np.array(values) - fmean(values)
    residuals = y - _cubic_fit(len(values)) @ y
    noise = max(residuals @ residuals, 1e-12 * (y @ y))
    a = np.clip(residuals[1:] @ residuals[:-1] / noise, 0, 0.8)
    variance = noise / (len(values) - 4) * (1 + a) / (1 - a)
    return float(time @ y / math.sqrt(variance * (time @ time)))


@cache
def _cubic_fit(size: int) -> NDArray[np.float64]:
    """Return the matrix that takes evenly spaced values to their least-squares cubic."""
    powers = np.vander(np.linspace(-1, 1, size), 4)
    return np.asarray(powers @ np.linalg.pinv(powers), dtype=np.float64)


def _series(rows: Sequence[Mapping[str, Any]], key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None]
