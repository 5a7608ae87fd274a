"""Gradient steps on a weighted sum of objectives."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import fmean

import torch
from torch import Tensor

from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.protocols import Metrics
from perstep.core.settings import TrainSettings
from perstep.core.steps import is_choice
from perstep.engine.core import Engine
from perstep.engine.packing import ValueRequest
from perstep.engine.scoring import Scores
from perstep.trainer.objectives.base import Loss, Objective

FREE_TEXT_SHARE = 1 / 3  # of the usual learning rate


def learning_rate(settings: TrainSettings, episodes: Sequence[Episode]) -> float:
    """Return the rate that was set, or else the default for learning from these episodes.

    Free text has no exploration terms to bring back what a step ruled out. At the usual rate, two
    updates can make a model certain of a wrong call, and then no group differs any more.
    """
    if settings.learning_rate is not None:
        return settings.learning_rate
    credited = (s for e in episodes for s in e.own_steps if s.advantage is not None)
    is_free_text = any(step.tokens and not is_choice(step) for step in credited)
    usual = 1.2e-4 if settings.lora_rank else 1e-5
    return usual * FREE_TEXT_SHARE if is_free_text else usual


def scheduled(settings: TrainSettings, update: int) -> float:
    """Return the share of the learning rate for an update. It rises, and may then fall."""
    warmup = settings.warmup_updates
    if update <= warmup:
        return update / (warmup + 1)
    done = (update - 1 - warmup) / max(1, settings.updates - warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return shares[settings.lr_scheduler]


class Learner:
    """An engine and its optimiser."""

    def __init__(self, engine: Engine, settings: TrainSettings) -> None:
        self.engine = engine
        self.settings = settings
        self._head = engine.network.value_head
        self._optimiser = engine.make_optimiser(settings)
        self._share = 1.0  # of the learning rate

    @property
    def has_moved(self) -> bool:
        """Whether the optimiser has changed a weight, before a checkpoint or since."""
        return self.settings.learning_rate != 0 and self._optimiser.has_stepped

    def schedule(self, update: int) -> None:
        """Take up the learning rate of this update, counted from 1."""
        self._share = scheduled(self.settings, update)

    def learn(self, data: Data, objectives: Sequence[tuple[float, Objective]]) -> Metrics:
        """Take a step for each minibatch of each epoch. What is held fixed is found before any.

        Metrics are those of the first epoch. Clip fractions are those of the last.
        """
        self.engine.sampler.reset()  # its cache is about to go stale, and learning needs the room
        batches = [
            [(weight, objective(part, self.engine)) for weight, objective in objectives]
            for part in minibatches(data, self.settings.minibatches)
        ]
        every = [loss for batch in batches for _, loss in batch]
        rate = self._share * learning_rate(self.settings, data.episodes)
        head_rate = self._share * max((loss.head_rate for loss in every), default=0.0)
        epochs = [
            _mean([self._step(batch, every, rate, head_rate) for batch in batches])
            for _ in range(self.settings.epochs)
        ]
        self.engine.set_version(self.engine.version + 1)
        clipped = {k: v for k, v in epochs[-1].items() if k.endswith("clip_fraction")}
        counts: Metrics = {}
        for loss in every:
            counts |= {name: counts.get(name, 0) + n for name, n in loss.counts.items()}
        return counts | epochs[0] | clipped

    @torch.no_grad()
    def measure(self, data: Data, objectives: Sequence[tuple[float, Objective]]) -> Metrics:
        """Return the loss and its metrics, and change nothing."""
        return self._pass([(w, objective(data, self.engine)) for w, objective in objectives])

    def _pass(self, losses: Sequence[tuple[float, Loss]]) -> Metrics:
        """Score every objective's requests on one tree, so what they share is computed once."""
        requests = [request for _, loss in losses for request in loss.requests]
        sizes = [sum(len(r.decisions()) for r in loss.requests) for _, loss in losses]
        scored = sum(len(r.decisions()) for r in requests if not isinstance(r, ValueRequest))
        totals: Metrics = defaultdict(float)
        scorer, learns = self.engine.scorer, torch.is_grad_enabled() or not any(sizes)
        for scores in scorer.packs(requests) if learns else [scorer.whole(requests)]:
            shares = []
            for (weight, loss), span in zip(losses, pairwise([0, *accumulate(sizes)]), strict=True):
                share, metrics = loss.share(_within(scores, *span))
                shares.append(weight * share)
                for name, value in metrics.items():
                    totals[name] += value.item()
            total = torch.stack(shares).sum()
            if torch.is_grad_enabled():
                total.backward()
            totals["loss"] += total.item()
            if scored:
                totals["entropy"] += scores.entropy.sum().item() / scored
        return dict(totals)

    def _gradient(self, losses: Sequence[tuple[float, Loss]]) -> Metrics:
        """A pass that runs out of memory leaves nothing behind, and starts over."""
        seen = self._head.seen.clone()

        def attempt() -> Metrics:
            try:
                return self._pass(losses)
            except torch.OutOfMemoryError:
                self._optimiser.zero_grad()
                self._head.seen.copy_(seen)
                for _, loss in losses:
                    loss.restarted()
                raise

        return self.engine.scorer.retrying(attempt)

    def _step(
        self,
        losses: Sequence[tuple[float, Loss]],
        every: Sequence[Loss],
        rate: float,
        head_rate: float,
    ) -> Metrics:
        """A batch without a signal moves nothing. Adam would make a whole step of any gradient."""
        regularizers = [loss.regularizes for _, loss in losses]
        has_signal = any(loss.requests and not loss.regularizes for _, loss in losses)
        if not (has_signal or all(regularizers)) or not (totals := self._gradient(losses)):
            return {}
        self.engine.scorer.sum_gradients()
        norm = self._optimiser.clip(self.settings.max_grad_norm)
        if not math.isfinite(norm):
            raise FloatingPointError("the gradient is not finite; try a lower learning_rate")
        if not norm and self._head.weight.grad is None:
            self._optimiser.zero_grad()
            return totals | {"grad_norm": 0.0}
        self._optimiser.step(rate, head_rate)
        for _, loss in losses:
            loss.stepped()
        for loss in every:
            loss.moved()
        return totals | {"grad_norm": norm, "learning_rate": rate}

    def restart(self) -> None:
        """Go back to the weights as they were loaded, and forget the optimiser's moments."""
        self.engine.restart()
        self._optimiser.reset()

    def state(self) -> dict[str, Tensor]:
        """Return the trainable weights and the optimiser's state, by name."""
        return self._optimiser.state()

    def restore(self, tensors: dict[str, Tensor], version: int) -> None:
        """Go back to what `state` returned."""
        self._optimiser.restore(tensors)
        self.engine.set_version(version)


def minibatches(data: Data, count: int) -> list[Data]:
    """Deal the tasks out in turn. A task stays whole, and with it its pairs."""
    if count == 1 or not data:
        return [data]
    tasks = list(data.by_task().values())
    return [Data.joined(tasks[turn::count]) for turn in range(min(count, len(tasks)))]


def _mean(steps: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for metrics in steps for name in metrics)
    return {name: fmean(metrics[name] for metrics in steps if name in metrics) for name in names}


def _within(scores: Scores, start: int, end: int) -> Scores:
    """Return the scores of one objective's decisions, numbered from its first."""
    rows = ((scores.places >= start) & (scores.places < end)).nonzero().squeeze(1)
    places, *values = (column.index_select(0, rows) for column in scores)
    return Scores(places - start, *values)
