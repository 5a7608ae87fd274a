"""What an estimator can say beyond one number a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from perstep.credit.batch import Batch, Flags, Floats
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


def without_outcomes(estimator: _Estimator) -> _Estimator:
    """Mark an estimator that also scores episodes with no outcome, such as open candidates."""
    vars(estimator)["needs_outcome"] = False
    return estimator
