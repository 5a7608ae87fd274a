"""A user's loss on tokens, as an objective."""

import inspect
from functools import update_wrapper
from typing import Any, NamedTuple

from torch import Tensor

from perstep.credit.operations import Positive
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.episode import Episode
from perstep.errors import InputError
from perstep.learn.decisions import Decisions, Unit
from perstep.learn.losses import Aggregation
from perstep.learn.objectives import Loss, Measured, advantages_of
from perstep.learn.ratios import Ratios
from perstep.parts import Part, describe


class Chosen(NamedTuple):
    """Some of the tokens that the policy chose. All but `advantage` carry gradient."""

    logprob: Tensor
    ratio: Tensor
    advantage: Tensor
    entropy: Tensor


def objective_of(loss: Part) -> Part:
    """Return an objective with the keyword arguments of `loss`, and those of every policy loss."""

    def objective(
        episodes: list[Episode],
        engine: Engine,
        *,
        ratio: Unit = "token",
        agg: Aggregation = "token-mean",
        scale: Positive | None = None,
        normalize_advantages: bool = True,
        **own: Any,
    ) -> Loss:
        batch = Decisions(episodes, engine, agg, scale)
        ratios = Ratios(batch, engine, ratio)
        advantages = advantages_of(batch, normalize_advantages)

        def share(scores: Scores) -> Measured:
            places = scores.places
            tokens = Chosen(scores.logprobs, ratios(scores), advantages[places], scores.entropy)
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


def _checked(loss: Part, tokens: Chosen, settings: dict[str, Any]) -> Tensor:
    try:
        values = loss(tokens, **settings)
    except Exception as error:
        raise InputError(f"{loss.__name__} raised {describe(error)}") from error
    if not isinstance(values, Tensor) or values.shape != tokens.logprob.shape:
        raise InputError(f"{loss.__name__} must return a tensor with one loss for each token")
    if tokens.logprob.requires_grad and not values.requires_grad:
        raise InputError(f"{loss.__name__} has no gradient: use logprob, ratio or entropy in it")
    return values
