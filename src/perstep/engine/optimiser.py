"""AdamW on the weights of a model that learn, and on its value head."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from perstep.core.settings import TrainSettings
from perstep.engine import upgrading

if TYPE_CHECKING:
    from perstep.engine.core import Engine

HEAD = "value_head"


class Optimiser:
    """Everything that turns gradients into new weights, and that a checkpoint holds of a model."""

    def __init__(self, engine: "Engine", settings: TrainSettings) -> None:
        self._engine, self._head = engine, engine.network.value_head
        self.weights = engine.weights | {HEAD: self._head.weight}
        self.adam = torch.optim.AdamW(
            [{"params": list(engine.weights.values())}, {"params": [self._head.weight]}],
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    @property
    def has_stepped(self) -> bool:
        return bool(self.adam.state)

    def clip(self, max_norm: float) -> float:
        """Scale the model's gradient down to this norm. Return the norm that it had."""
        return torch.nn.utils.clip_grad_norm_(self._engine.weights.values(), max_norm).item()

    def step(self, rate: float, head_rate: float) -> None:
        """Move the weights, and drop the gradient."""
        model, head = self.adam.param_groups
        model["lr"], head["lr"] = rate, head_rate
        self.adam.step()
        # The fused step does not say that it wrote.
        torch.autograd.graph.increment_version(self._engine.weights.values())
        self.adam.zero_grad()

    def zero_grad(self) -> None:
        self.adam.zero_grad()

    def reset(self) -> None:
        """Forget Adam's moments."""
        self.adam.state.clear()

    def state(self) -> dict[str, Tensor]:
        """Return the weights, their moving average and Adam's moments, each as `kind/name`."""
        tensors = {f"moments/{HEAD}": self._head.moments}
        tensors |= {f"average/{name}": weight for name, weight in self._engine.average.items()}
        for name, weight in self.weights.items():
            tensors[f"weight/{name}"] = weight.detach()
            tensors |= {f"{k}/{name}": v for k, v in self.adam.state.get(weight, {}).items()}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Go back to what `state` returned."""
        self._take(upgrading.fitted(tensors, self.weights))

    @torch.no_grad()
    def _take(self, tensors: Mapping[str, Tensor]) -> None:
        saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            saved[name][kind] = tensor
        unused = {"weight": 0 * self._head.weight, "moments": 0 * self._head.moments}
        saved[HEAD] = unused | saved[HEAD]  # a checkpoint need not have a head
        self._head.moments.copy_(saved[HEAD].pop("moments"))
        for name, weight in self.weights.items():
            weight.copy_(saved[name].pop("weight"))
        self._engine.average = {
            name: own.pop("average") for name, own in saved.items() if "average" in own
        }
        state = {i: saved[name] for i, name in enumerate(self.weights) if saved[name]}
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state})
