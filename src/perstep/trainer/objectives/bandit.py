"""A policy gradient on logged steps that are each rated good or wrong."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from perstep.core.data import Data
from perstep.core.episode import Tokens
from perstep.core.steps import LABELS, Names
from perstep.engine.core import Engine
from perstep.models.reward_inputs import reference_logprobs
from perstep.trainer.objectives.base import Loss, Measured
from perstep.trainer.objectives.batch_loss import BatchLoss, sums
from perstep.trainer.objectives.encoded import EncodedBatch
from perstep.trainer.objectives.loss_mask import request
from perstep.transforms.labels import rated_replies

FLOOR = 0.01  # under a logged probability, which bounds the weight of a wrong step


def bandit_loss(
    logprobs: Tensor, logged: Tensor, lengths: Tensor, good: Tensor, penalty: float
) -> Tensor:
    """Return -c R log p / length for each action. Chen et al. 2024, ReSpect.

    A good one has R = c = 1. A wrong one has R = -penalty and c = p / max(0.01, logged p), with no
    gradient through c, so the push fades as the action becomes unlikely.
    """
    weight = (logprobs.detach() - logged.clamp(min=math.log(FLOOR))).exp()
    return -torch.where(good, 1.0, -penalty * weight) * logprobs / lengths


def bandit(
    data: Data,
    engine: Engine,
    *,
    wrong_penalty: Annotated[float, Field(ge=0)] = 0.1,
    labels: Names = LABELS,
) -> Loss:
    """The mean of `bandit_loss`. Where a log has no log-probs, the starting policy's stand in."""
    encoded, actions, verdicts = EncodedBatch(engine), list[Tokens](), []
    for episode in data.episodes:
        for decision, reply, is_good, _ in rated_replies(episode, labels):
            for tokens in encoded.inputs.replies(decision, [reply]):
                if reply == decision.reply():
                    tokens = encoded.inputs.as_sampled(decision.step, tokens)
                if request(tokens).decisions():
                    actions.append(tokens)
                    verdicts.append(is_good)
    requests, good = list(map(request, actions)), encoded.column(verdicts).bool()
    sizes = [len(one.decisions()) for one in requests]
    lengths, logged = encoded.column(sizes), encoded.column(_logged(engine, actions))

    def loss(logprobs: Tensor) -> Measured:
        return bandit_loss(sums(logprobs, sizes), logged, lengths, good, wrong_penalty).mean(), {}

    whole = BatchLoss(engine, requests, "logprobs", loss, range(len(requests)))
    return encoded.counted(whole.loss(), len(requests))


def _logged(engine: Engine, actions: list[Tokens]) -> list[float]:
    lacking = [request(tokens) for tokens in actions if not tokens.logprobs]
    sizes = [len(one.decisions()) for one in lacking]
    at_start = iter(reference_logprobs(engine, lacking).split(sizes))
    return [sum(t.logprobs) if t.logprobs else next(at_start).sum().item() for t in actions]
