"""Gradient steps on a weighted sum of objectives."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from perstep.engine.core import Engine
from perstep.engine.scoring import Scores, ValueRequest
from perstep.episode import Episode
from perstep.learn.objectives import Loss, Objective
from perstep.parts import Metrics
from perstep.settings import TrainSettings


def default_rate(settings: TrainSettings) -> float:
    return 1.2e-4 if settings.lora_rank else 1e-5


class Learner:
    """An engine and its optimiser."""

    def __init__(self, engine: Engine, settings: TrainSettings) -> None:
        assert settings.learning_rate is not None
        self.engine = engine
        self.settings = settings
        self._head = engine.network.value_head
        self._weights = engine.weights | {"value_head": self._head.weight}
        groups = [{"params": list(engine.weights.values())}, {"params": [self._head.weight]}]
        self._optimiser = torch.optim.Adam(
            groups, settings.learning_rate, betas=(0.9, 0.99), fused=True
        )

    def learn(
        self, episodes: list[Episode], objectives: Sequence[tuple[float, Objective]]
    ) -> tuple[list[Episode], Metrics]:
        """Take one step for each epoch. Metrics are from before the first, but clip fractions."""
        self.engine.sampler.reset()  # its cache is about to go stale, and learning needs the room
        losses = [(weight, objective(episodes, self.engine)) for weight, objective in objectives]
        head_rate = max((loss.head_rate for _, loss in losses), default=0.0)
        self._optimiser.param_groups[1]["lr"] = head_rate
        epochs = [self._step(losses) for _ in range(self.settings.epochs)]
        self.engine.set_version(self.engine.version + 1)
        clipped = {k: v for k, v in epochs[-1].items() if k.endswith("clip_fraction")}
        counts = {name: n for _, loss in losses for name, n in loss.counts.items()}
        return episodes, counts | epochs[0] | clipped

    @torch.no_grad()
    def measure(
        self, episodes: list[Episode], objectives: Sequence[tuple[float, Objective]]
    ) -> Metrics:
        """Return the loss and its metrics, and change nothing."""
        return self._pass([(w, objective(episodes, self.engine)) for w, objective in objectives])

    def _pass(self, losses: Sequence[tuple[float, Loss]]) -> Metrics:
        """Score every objective's requests on one tree, so what they share is computed once."""
        requests = [request for _, loss in losses for request in loss.requests]
        sizes = [sum(len(r.decisions()) for r in loss.requests) for _, loss in losses]
        scored = sum(len(r.decisions()) for r in requests if not isinstance(r, ValueRequest))
        totals: Metrics = defaultdict(float)
        packs = self.engine.scorer.packs(requests)
        for scores in packs if torch.is_grad_enabled() else _joined(list(packs)):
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

    def _step(self, losses: Sequence[tuple[float, Loss]]) -> Metrics:
        if not (totals := self._pass(losses)):
            return {}
        weights = self.engine.weights.values()
        norm = torch.nn.utils.clip_grad_norm_(weights, self.settings.max_grad_norm)
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite; try a lower learning_rate")
        self._optimiser.step()
        torch.autograd.graph.increment_version(weights)  # the fused step does not say it wrote
        self._optimiser.zero_grad()
        for _, loss in losses:
            loss.moved()
        return totals | {"grad_norm": norm.item()}

    def restart(self) -> None:
        """Go back to the weights as they were loaded, and forget the optimiser's moments."""
        self.engine.restart()
        self._optimiser.state.clear()

    def state(self) -> dict[str, Tensor]:
        """Return the trainable weights and the optimiser's state, by name."""
        tensors = {"moments/value_head": self._head.moments}
        for name, weight in self._weights.items():
            tensors[f"weight/{name}"] = weight.detach()
            tensors |= {f"{k}/{name}": v for k, v in self._optimiser.state.get(weight, {}).items()}
        return tensors

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor], version: int) -> None:
        """Go back to what `state` returned."""
        saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            saved[name][kind] = tensor
        unused = {"weight": 0 * self._head.weight, "moments": 0 * self._head.moments}
        saved["value_head"] = unused | saved["value_head"]  # a checkpoint need not have a head
        self._head.moments.copy_(saved["value_head"].pop("moments"))
        for name, weight in self._weights.items():
            weight.copy_(saved[name].pop("weight"))
        state = {i: saved[name] for i, name in enumerate(self._weights) if saved[name]}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})
        self.engine.set_version(version)


def _joined(packs: list[Scores]) -> list[Scores]:
    """Without a gradient all scores fit in memory, which saves a loss over pairs its extra pass."""
    return [Scores(*map(torch.cat, zip(*packs, strict=True)))] if packs else []


def _within(scores: Scores, start: int, end: int) -> Scores:
    """Return the scores of one objective's decisions, numbered from its first."""
    rows = ((scores.places >= start) & (scores.places < end)).nonzero().squeeze(1)
    places, *values = (column.index_select(0, rows) for column in scores)
    return Scores(places - start, *values)
