"""How far the policy has moved since it acted, by token, by turn or by episode."""

import math

import torch
from torch import Tensor

from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.trainer.objectives import formulas
from perstep.trainer.objectives.loss_mask import LossMask, Unit


class Ratios:
    """A batch's importance ratios, p / p_old, which do not depend on how it is packed.

    A unit of several steps may lie in several packs, so its ratio is found beforehand, in a pass
    without gradient. While the weights are those that acted, it is 1 and needs no pass.
    """

    def __init__(self, batch: LossMask, engine: Engine, unit: Unit) -> None:
        self._batch, self._scorer = batch, engine.scorer
        self._units = None if unit == "token" else batch.units(unit)
        self._spans_packs = batch.spans_steps(unit)
        self.sampled = batch.column(
            lambda step, tokens, i: tokens.logprobs[i] if tokens.logprobs else math.nan
        )
        # For a step that these very weights wrote, the old log-prob is the first that is scored.
        # The sampler's differs from it by rounding alone, and would tie the gradient to batching.
        current = batch.column(lambda step, tokens, i: tokens.version == engine.version).bool()
        self._old = self.sampled.masked_fill(current, math.nan)
        self._drift = torch.zeros_like(self._old) if self._old.isnan().all() else None

    def __call__(self, scores: Scores) -> Tensor:
        """Return the ratio at each decision of a pack."""
        places, now = scores.places, scores.logprobs.detach()
        self._old[places] = old = formulas.known(self._old[places], now)
        if self._units is None:
            return formulas.token_ratio(scores.logprobs, old)
        if not self._spans_packs:
            return formulas.unit_ratio(
                scores.logprobs, formulas.means(now - old, self._units[places])
            )
        if self._drift is None:
            now = self._scorer.logprobs(self._batch.requests)
            self._drift = formulas.means(now - formulas.known(self._old, now), self._units)
        return formulas.unit_ratio(scores.logprobs, self._drift[places])

    def moved(self) -> None:
        """Note that the weights have changed."""
        self._old, self._drift = formulas.known(self._old, self.sampled), None

    def rebase(self) -> Tensor:
        """Take the present weights for the old policy, and return log(p_old / p_sampler)."""
        self._old = self._scorer.logprobs(self._batch.requests)
        self._drift = torch.zeros_like(self._old)
        return self._old - formulas.known(self.sampled, self._old)
