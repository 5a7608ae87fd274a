"""What an estimator or a reward shaping can say beyond one number a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from perstep.core.arrays import Flags, Floats
from perstep.credit.batch import Batch
from perstep.credit.tokens import TokenRows

_Estimator = TypeVar("_Estimator", bound=Callable[..., Any])


@dataclass(frozen=True)
class Credit:
    """Advantages for a batch that may hold only some of the episodes that were given.

    Attributes:
        batch: The steps that get credit.
        advantages: One for each step, or for each of the `tokens`.
        compared: The steps that had a comparison, for the report. None if the method makes none.
        meta: Columns to keep in each step's `meta`.
    """

    batch: Batch
    advantages: Floats
    compared: Flags | None = None
    tokens: TokenRows | None = None
    meta: Mapping[str, Floats] = field(default_factory=dict)


class Rewards(NamedTuple):
    """What a reward shaping makes of the episodes that it could read: a reward for each step.

    The reward of an episode's last step stands for its outcome too.
    """

    batch: Batch
    values: Floats


def as_return(batch: Batch, worth: Floats) -> Rewards:
    """Return the rewards by which each episode earns what it is `worth`, at its last step."""
    return Rewards(batch, np.where(batch.last, worth, 0.0))


def without_outcomes(estimator: _Estimator) -> _Estimator:
    """Mark an estimator or a shaping that also reads episodes which have no outcome."""
    vars(estimator)["needs_outcome"] = False
    return estimator


def needs_outcome(part: Callable[..., Any]) -> bool:
    """Say whether an estimator or a shaping, bound or not, reads only episodes with an outcome."""
    return bool(getattr(getattr(part, "func", part), "needs_outcome", True))
