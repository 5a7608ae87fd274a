"""Objectives: episodes to the engine's requests, and the engine's scores to a loss.

Each loss is a mean over the decisions of the whole batch, given as one share for each pack, so
the gradient does not depend on how the batch is packed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

from perstep.engine.core import Engine
from perstep.engine.scoring import Request, Scores
from perstep.episode import Episode, Step, Tokens


class Loss(NamedTuple):
    """What to score, and a pack's share of the loss and of any metrics, given its scores."""

    requests: list[Request]
    share: Callable[[Scores], tuple[Tensor, dict[str, Tensor]]]


Objective: TypeAlias = Callable[[list[Episode], Engine], Loss]
_Updates: TypeAlias = Annotated[int, Field(ge=1)]


def policy_gradient(
    episodes: list[Episode], engine: Engine, *, clip: Annotated[float, Field(gt=0)] = 0.2
) -> Loss:
    """The clipped policy gradient, with advantages divided by their root mean square.

    The division makes the weights of other objectives independent of the scale of the rewards.
    """
    batch = Decisions(episodes, engine)
    advantages = batch.column(_advantage)
    advantages /= advantages.square().mean().sqrt().clamp(min=1e-6)
    sampled = batch.column(
        lambda step, tokens, i: tokens.logprobs[i] if tokens.logprobs else math.nan
    )
    # For a step that these very weights wrote, the old log-prob is the first that is scored here.
    # The sampler's differs from it by rounding alone, and would tie the gradient to its batching.
    current = batch.column(lambda step, tokens, i: tokens.version == engine.version).bool()
    old = sampled.masked_fill(current, math.nan)

    def share(scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        places, now = scores.places, scores.logprobs.detach()
        old[places] = torch.where(old[places].isnan(), now, old[places])
        loss, clipped = clipped_loss(scores.logprobs, old[places], advantages[places], clip)
        gap = (now - sampled[places]).abs().nan_to_num()
        metrics = {"clip_fraction": batch.share(clipped), "logprob_gap": batch.share(gap)}
        return batch.share(loss), metrics

    return Loss(batch.requests, share)


def entropy(episodes: list[Episode], engine: Engine, *, explore_updates: _Updates = 100) -> Loss:
    """Reward entropy as a fraction of its maximum: -H / log(number of allowed tokens).

    One weight then suits both a choice among four moves and free text from a whole vocabulary.
    """
    batch = Decisions(episodes, engine)
    strength = fading(engine.version, explore_updates)
    vocabulary = engine.network.config.vocab_size
    options = batch.column(
        lambda _, tokens, i: len(tokens.allowed[i]) if tokens.allowed else vocabulary
    )

    def share(scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        return -strength * batch.share(scores.entropy / options[scores.places].log()), {}

    return Loss(batch.requests, share)


def barrier(episodes: list[Episode], engine: Engine, *, explore_updates: _Updates = 100) -> Loss:
    """Keep every choice alive: -mean log p over the allowed tokens. Free text is left alone.

    Entropy's pull on a choice vanishes with its probability, so it cannot revive one that was
    ruled out too early. This pull stays. Agarwal et al. 2021, the log barrier.
    """
    batch = Decisions(episodes, engine)
    strength = fading(engine.version, explore_updates)
    return Loss(batch.requests, lambda scores: (-strength * batch.share(scores.mean_logprob), {}))


def kl(episodes: list[Episode], engine: Engine) -> Loss:
    """Penalise the divergence from the starting policy."""
    batch = Decisions(episodes, engine)
    with engine.at_start():
        start = engine.scorer.logprobs(batch.requests)

    def share(scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        divergence = batch.share(k3(scores.logprobs, start[scores.places]))
        return divergence, {"kl": divergence}

    return Loss(batch.requests, share)


def fading(done: int, updates: int) -> float:
    """Fall linearly from 1 to a floor of 1/10: exploring pays early, and costs successes late."""
    return max(0.1, 1 - done / updates)


def clipped_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """Return max(-A rho, -A clip(rho, 1 ± clip)) with rho = p / p_old, and where the clip binds.

    Schulman et al. 2017, Proximal Policy Optimization Algorithms.
    """
    ratio = (logprobs - old).clamp(-20, 20).exp()
    plain, held = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.where(held > plain, held, plain), held > plain


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Estimate KL from sampled tokens: exp(-x) + x - 1 with x = log p - log p_ref, at most 10."""
    x = (logprobs - reference).clamp(-20, 20)
    return (torch.expm1(-x) + x).clamp(max=10)


class Decisions:
    """The tokens to learn from: those that the model chose, in steps that have credit."""

    def __init__(self, episodes: Sequence[Episode], engine: Engine) -> None:
        steps = [
            (step, step.tokens)
            for episode in episodes
            for step in episode.own_steps
            if step.train and step.tokens and step.advantage is not None
        ]
        self.requests = [request(tokens) for _, tokens in steps]
        self._device = engine.network.device
        self._rows = [
            (step, tokens, i)
            for (step, tokens), asked in zip(steps, self.requests, strict=True)
            for i in asked.decisions()
        ]

    def column(self, value: Callable[[Step, Tokens, int], float]) -> Tensor:
        """Return a value for each decision, from its step and its place in the action."""
        return torch.tensor([float(value(*row)) for row in self._rows], device=self._device)

    def share(self, values: Tensor) -> Tensor:
        """Return one pack's part of the mean over all decisions."""
        return values.sum() / len(self._rows)


def request(tokens: Tokens) -> Request:
    """Return the request that scores an action under the distribution that it was drawn from."""
    allowed = tuple(map(tuple, tokens.allowed)) if tokens.allowed else None
    return Request(tuple(tokens.context), tuple(tokens.action), allowed, tokens.temperature)


def _advantage(step: Step, tokens: Tokens, i: int) -> float:
    return tokens.advantages[i] if tokens.advantages else step.advantage or 0.0
