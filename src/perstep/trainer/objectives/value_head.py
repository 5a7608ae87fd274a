"""The critic: a judge that reads the policy's value head, and the objective that trains it.

The head sits on the policy's own hidden state, so a value costs no tokens beyond the prefix tree.
"""

import math
from functools import partial
from typing import Annotated

import torch
from pydantic import Field

from perstep.core.data import Data
from perstep.core.episode import Step, Tokens
from perstep.core.errors import InputError
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.models.reward_inputs import VALUE_SOURCE, ValueLevel, value_request
from perstep.trainer.objectives import formulas
from perstep.trainer.objectives.base import Loss, Measured, of_head
from perstep.trainer.objectives.loss_mask import LossMask


def value_loss(
    data: Data,
    engine: Engine,
    *,
    value_level: ValueLevel = "turn",
    value_clip: Annotated[float, Field(gt=0)] = 0.5,
    head_learning_rate: Annotated[float, Field(ge=0)] = 0.1,
    whiten: bool = True,
) -> Loss:
    """Move each value towards A + V, as that was before whitening. Schulman et al. 2017, PPO.

    `whiten` is the estimator's setting: per-token targets can be had only where it is off.
    """
    if value_level == "token" and whiten:
        raise InputError("value_level = 'token' needs whiten = false, to get its targets")
    batch = LossMask(data.episodes, engine, ask=partial(value_request, level=value_level))
    targets = batch.column(_turn_target if value_level == "turn" else _token_target)
    old = torch.full_like(targets, math.nan)

    def share(scores: Scores) -> Measured:
        places = scores.places
        old[places] = formulas.known(old[places], scores.values.detach())
        errors, clipped = formulas.value_loss(
            scores.values, old[places], targets[places], value_clip
        )
        loss = batch.share(errors)
        return loss, {"value_loss": loss, "value_clip_fraction": batch.share(clipped)}

    return of_head(Loss(batch.requests, share), engine, head_learning_rate)


def _turn_target(step: Step, tokens: Tokens, i: int) -> float:
    if not isinstance(target := step.meta.get("value_target"), int | float):
        raise InputError(
            "value_loss needs each step's meta['value_target'], which the estimator gae_turn "
            "gives. With an estimator over tokens, set value_level = 'token'."
        )
    return target


def _token_target(step: Step, tokens: Tokens, i: int) -> float:
    given = (f.meta.get("values") for f in step.feedback if f.source == VALUE_SOURCE)
    values = next(filter(None, given), None)
    if not values or not tokens.advantages:
        raise InputError("value_level = 'token' needs an estimator over tokens, such as gae_token")
    return tokens.advantages[i] + float(values[i])
