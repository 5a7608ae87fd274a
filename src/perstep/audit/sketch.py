"""Policy gradients along a few random directions, which keep their lengths and angles."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from perstep.core.arrays import Floats
from perstep.core.console import progress
from perstep.core.episode import Episode
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.trainer.objectives.loss_mask import request

CHANGE = 0.003  # in a typical log-prob: well above rounding, and still nearly linear


class Sketch:
    """The slopes of every distinct action in some episodes."""

    def __init__(self, episodes: Iterable[Episode], engine: Engine, directions: int, seed: int):
        steps = (step for episode in episodes for step in episode.own_steps)
        requests = list(dict.fromkeys(request(step.tokens) for step in steps if step.tokens))
        ends = np.cumsum([len(asked.decisions()) for asked in requests])
        pieces = np.split(slopes(engine, requests, directions, seed), ends[:-1])
        self._slopes, self._directions = dict(zip(requests, pieces, strict=True)), directions

    def gradients(self, episodes: Iterable[Episode], groups: Sequence[str | None]) -> Floats:
        """Return Σ advantage x slope over each group's decisions."""
        totals = {group: np.zeros(self._directions) for group in groups}
        for episode in episodes:
            for step in episode.own_steps:
                if step.train and step.tokens and step.advantage is not None:
                    asked, each = request(step.tokens), step.tokens.advantages
                    weights = [each[i] if each else step.advantage for i in asked.decisions()]
                    totals[episode.group] += np.array(weights) @ self._slopes[asked]
        return np.array(list(totals.values()))


def slopes(engine: Engine, requests: Sequence[ScoreRequest], directions: int, seed: int) -> Floats:
    """Return d log p / d direction for each decision and direction, by finite differences.

    Any weighting of the decisions then has its gradient for the price of a dot product, so one
    forward pass a direction serves every estimator and every task.
    """
    base, weights = engine.scorer.logprobs(requests), engine.weights.values()
    kept = [weight.detach().clone() for weight in weights]

    def change(direction: int, size: float) -> Floats:
        with torch.no_grad():
            for weight, towards in zip(weights, noise(engine, seed, direction), strict=True):
                weight.add_(towards, alpha=size)
            moved = engine.scorer.logprobs(requests)
            for weight, before in zip(weights, kept, strict=True):
                weight.copy_(before)
        return np.asarray((moved - base).cpu(), dtype=np.float64)

    size = 1e-4
    size *= min(100, CHANGE / max(np.sqrt(np.mean(change(0, size) ** 2)), 1e-12))
    columns = []
    with progress("gradients", directions) as advance:
        for direction in range(directions):
            columns.append(change(direction, size) / size)
            advance()
    return np.transpose(columns)


def noise(engine: Engine, seed: int, direction: int) -> list[torch.Tensor]:
    """Return a direction: a standard normal tensor for each trainable weight."""
    rng = np.random.default_rng([seed, direction])
    return [
        torch.from_numpy(rng.standard_normal(weight.shape, np.float32)).to(weight.device)
        for weight in engine.weights.values()
    ]
