"""What an objective is: training data to the engine's requests, and their scores to a loss.

Each loss is over the decisions of the whole batch, given as one share for each pack, so the
gradient does not depend on how the batch is packed.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from perstep.core.data import Data
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scores

_O = TypeVar("_O", bound=Callable[..., Any])

Measured: TypeAlias = tuple[Tensor, dict[str, Tensor]]
"""A loss, or a pack's share of one, and metrics by name."""


class Loss(NamedTuple):
    """What to score, and a pack's share of the loss and of any metrics, given its scores."""

    requests: list[ScoreRequest]
    share: Callable[[Scores], Measured]
    moved: Callable[[], None] = lambda: None  # called after each change to the weights
    stepped: Callable[[], None] = lambda: None  # and before that, if this loss had a part in it
    head_rate: float = 0.0  # the learning rate of the value head, for a loss that reads it
    counts: Mapping[str, float] = MappingProxyType({})  # of the batch, for the metrics
    regularizes: bool = False  # it takes part only in a step that another loss has a signal for
    restarted: Callable[[], None] = lambda: None  # called when a pass is given up halfway


Objective: TypeAlias = Callable[[Data, Engine], Loss]


def of_head(loss: Loss, engine: Engine, rate: float) -> Loss:
    """Return the loss as one that trains the head, at this rate."""
    return loss._replace(stepped=engine.network.value_head.adapt, head_rate=rate)


def reads(kind: Literal["examples", "pairs"]) -> Callable[[_O], _O]:
    """Mark an objective that learns from the batch's SFT examples, or from its pairs."""

    def marked(objective: _O) -> _O:
        vars(objective)["reads"] = kind
        return objective

    return marked
