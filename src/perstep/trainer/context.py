"""What a stage is, and what it can use besides its data."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from perstep.core.arguments import RESOURCES
from perstep.core.data import Data
from perstep.core.protocols import Metrics
from perstep.models.base import Model
from perstep.rollout.groups import Rollouts

if TYPE_CHECKING:
    from perstep.engine.core import Engine
    from perstep.trainer.learner import Learner


@dataclass(frozen=True)
class Context:
    """The models, the rollouts and the state of a command. Each is loaded only if a stage asks.

    A part asks by naming a parameter `engine`, `chat`, `rollouts` or `memory`.

    Attributes:
        engine: Returns the policy's engine.
        chat: Returns a frozen model to judge or to write with. In training, the starting policy.
        rollouts: Returns the policy in its environment.
        memory: Plain data that lasts from update to update, and is saved with each checkpoint.
        learners: The models in training, by name. The first is the one that is evaluated.
        metrics: What the stages have measured in this update.
    """

    engine: Callable[[], "Engine"] | None = None
    chat: Callable[[], Model] | None = None
    rollouts: Callable[[], Rollouts] | None = None
    memory: dict[str, Any] | None = None
    learners: Mapping[str, "Learner"] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)

    @property
    def resources(self) -> set[str]:
        """The names of what it can give."""
        return {name for name in RESOURCES if getattr(self, name) is not None}

    def get(self, name: str) -> Any:
        """Return one of its `resources`."""
        return self.memory if name == "memory" else getattr(self, name)()

    def only(self, names: Container[str]) -> Self:
        """Return the context with none but these of its resources."""
        others: dict[str, Any] = {name: None for name in RESOURCES if name not in names}
        return replace(self, **others)

    def of_model(self, name: str | None) -> Self:
        """Return the context whose `engine` is that of this model in training, if there is one."""
        learner = self.learners.get(name or "")
        return replace(self, engine=lambda: learner.engine) if learner else self


Stage: TypeAlias = Callable[[Data, Context], Data]
"""One entry of a recipe, ready to run. It adds what it measures to the context's `metrics`."""


def run_stages(stages: Iterable[Stage], data: Data, context: Context) -> Data:
    """Return the data as the last of the stages left it."""
    for stage in stages:
        data = stage(data, context)
    return data
