"""A user's loss on tokens, as an objective."""

import inspect
from functools import update_wrapper
from typing import Any, NamedTuple

from torch import Tensor

from perstep.core.data import Data
from perstep.core.errors import InputError
from perstep.core.loading import describe
from perstep.core.protocols import Part
from perstep.credit.operations import Positive
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.trainer.objectives.base import Loss, Measured
from perstep.trainer.objectives.formulas import Aggregation
from perstep.trainer.objectives.loss_mask import LossMask, Unit
from perstep.trainer.objectives.policy_gradient import advantages_of
from perstep.trainer.objectives.ratios import Ratios


class SampledTokens(NamedTuple):
    """Some of the tokens that the policy chose. All but `advantage` carry gradient."""

    logprob: Tensor
    ratio: Tensor
    advantage: Tensor
    entropy: Tensor


def objective_of(loss: Part) -> Part:
    """Return an objective with the keyword arguments of `loss`, and those of every policy loss."""

    def objective(
        data: Data,
        engine: Engine,
        *,
        ratio: Unit = "token",
        agg: Aggregation = "token-mean",
        scale: Positive | None = None,
        normalize_advantages: bool = True,
        **own: Any,
    ) -> Loss:
        batch = LossMask(data.episodes, engine, agg, scale)
        ratios = Ratios(batch, engine, ratio)
        advantages = advantages_of(batch, normalize_advantages)

        def share(scores: Scores) -> Measured:
            places = scores.places
            tokens = SampledTokens(
                scores.logprobs, ratios(scores), advantages[places], scores.entropy
            )
            return batch.aggregate(_checked(loss, tokens, own), places), {}

        return Loss(batch.requests, share, ratios.moved)

    *shared, _ = inspect.signature(objective).parameters.values()
    _, *own = inspect.signature(loss, eval_str=True).parameters.values()
    if clash := {p.name for p in shared} & {p.name for p in own}:
        raise InputError(f"{loss.__name__} has a setting {min(clash)!r}, a name that perstep uses")
    update_wrapper(objective, loss)
    keywords = (p.replace(kind=p.KEYWORD_ONLY) for p in own)
    vars(objective)["__signature__"] = inspect.Signature([*shared, *keywords])
    return objective


def _checked(loss: Part, tokens: SampledTokens, settings: dict[str, Any]) -> Tensor:
    try:
        values = loss(tokens, **settings)
    except Exception as error:
        raise InputError(f"{loss.__name__} raised {describe(error)}") from error
    if not isinstance(values, Tensor) or values.shape != tokens.logprob.shape:
        raise InputError(f"{loss.__name__} must return a tensor with one loss for each token")
    if tokens.logprob.requires_grad and not values.requires_grad:
        raise InputError(f"{loss.__name__} has no gradient: use logprob, ratio or entropy in it")
    return values
