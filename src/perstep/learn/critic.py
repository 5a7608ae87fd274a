"""The critic: a judge that reads the policy's value head, and the objective that trains it.

The head sits on the policy's own hidden state, so a value costs no tokens beyond the prefix tree.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated, Literal, TypeAlias

import torch
from pydantic import Field

from perstep.engine.core import Engine
from perstep.engine.packing import ValueRequest
from perstep.engine.scoring import Scores
from perstep.episode import Episode, Feedback, Step, Tokens
from perstep.errors import InputError
from perstep.learn import losses
from perstep.learn.decisions import Decisions
from perstep.learn.objectives import Loss, Measured, of_head

_SOURCE = "value"
_Level: TypeAlias = Literal["turn", "token"]


def value(
    episodes: list[Episode], engine: Engine, *, value_level: _Level = "turn"
) -> Iterator[tuple[Episode | Step, Feedback]]:
    """Give the value at the end of each step's context, as the value after what came before it.

    At the level of tokens, each step also gets the value before each of its own.
    """
    asked = [
        (episode.steps[t - 1] if t else episode, step, _request(step.tokens, value_level))
        for episode in episodes
        if episode.status != "failed"
        for t, step in enumerate(episode.steps)
        if step.tokens
    ]
    values = iter(engine.scorer.values([request for *_, request in asked]).tolist())
    for before, step, request in asked:
        row = list(islice(values, len(request.action)))
        yield before, Feedback(source=_SOURCE, kind="value", score=row[0])
        if value_level == "token":
            yield step, Feedback(source=_SOURCE, kind="value", meta={"values": row})


def value_loss(
    episodes: list[Episode],
    engine: Engine,
    *,
    value_level: _Level = "turn",
    value_clip: Annotated[float, Field(gt=0)] = 0.5,
    head_learning_rate: Annotated[float, Field(ge=0)] = 0.1,
    whiten: bool = True,
) -> Loss:
    """Move each value towards A + V, as that was before whitening. Schulman et al. 2017, PPO.

    `whiten` is the estimator's setting: per-token targets can be had only where it is off.
    """
    if value_level == "token" and whiten:
        raise InputError("value_level = 'token' needs whiten = false, to get its targets")
    batch = Decisions(episodes, engine, ask=partial(_request, level=value_level))
    targets = batch.column(_turn_target if value_level == "turn" else _token_target)
    old = torch.full_like(targets, math.nan)

    def share(scores: Scores) -> Measured:
        places = scores.places
        old[places] = losses.known(old[places], scores.values.detach())
        errors, clipped = losses.value_loss(scores.values, old[places], targets[places], value_clip)
        loss = batch.share(errors)
        return loss, {"value_loss": loss, "value_clip_fraction": batch.share(clipped)}

    return of_head(Loss(batch.requests, share), engine, head_learning_rate)


def _request(tokens: Tokens, level: _Level) -> ValueRequest:
    action = tokens.action if level == "token" else tokens.action[:1]
    return ValueRequest(tokens.keyed()[0], tuple(action or [0]))  # the last is never read


def _turn_target(step: Step, tokens: Tokens, i: int) -> float:
    if not isinstance(target := step.meta.get("value_target"), int | float):
        raise InputError(
            "value_loss needs each step's meta['value_target'], which the estimator gae_turn "
            "gives. With an estimator over tokens, set value_level = 'token'."
        )
    return target


def _token_target(step: Step, tokens: Tokens, i: int) -> float:
    given = (f.meta.get("values") for f in step.feedback if f.source == _SOURCE)
    values = next(filter(None, given), None)
    if not values or not tokens.advantages:
        raise InputError("value_level = 'token' needs an estimator over tokens, such as gae_token")
    return tokens.advantages[i] + float(values[i])
