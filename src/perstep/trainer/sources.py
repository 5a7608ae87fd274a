"""Where a run's batches come from: an environment, or a log."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias, cast

from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.protocols import Part, Stage
from perstep.core.settings import TrainSettings
from perstep.engine.core import Engine
from perstep.rollout.groups import Rollouts
from perstep.rollout.guidance import LEARNED, learned
from perstep.rollout.plan import Plan
from perstep.rollout.remote import RemoteRollouts
from perstep.rollout.statistics import require_some
from perstep.rollout.tasks import Task, Tasks
from perstep.trainer.offline import OfflineDataset
from perstep.trainer.update import through, update

Updated: TypeAlias = tuple[list[Episode], dict[str, Any]]


class Source(Protocol):
    """Episodes to learn from, and others to be measured on."""

    def update(self, number: int, memory: dict[str, Any]) -> Updated:
        """Pass an update's batch through the stages, and return it with its row of metrics."""

    def held_out(self) -> list[Episode]:
        """Return episodes of tasks that no update has."""


@dataclass(frozen=True)
class Played:
    """Episodes that the policy plays, under any guidance that a stage has left in `memory`.

    A policy that is `frozen` plays held-out tasks as it does the others, for the models that learn.
    """

    settings: TrainSettings
    tasks: Tasks
    rollouts: Rollouts
    engine: Engine
    stages: Sequence[Stage]
    rollout_stages: Sequence[Part] = ()
    branches: bool = False
    frozen: bool = False
    memory: dict[str, Any] = field(default_factory=dict)

    def update(self, number: int, memory: dict[str, Any]) -> Updated:
        tasks = self.tasks.training(number, self.settings.tasks)
        plan = Plan(number, tasks, self._guided(), self.tasks, self.rollout_stages, memory=memory)
        if ahead := self.settings.compute.staleness:
            coming = range(number, min(number + ahead, self.settings.updates) + 1)
            batches = {f"u{n}": self.tasks.training(n, self.settings.tasks) for n in coming}
            cast("RemoteRollouts", self.rollouts).play_ahead(batches, self.settings.samples)
        self.engine.sampler.reset()  # an update must not depend on what was sampled before it
        with self.rollouts.snapshots() if self.branches else nullcontext():
            return update(plan, self.stages, self.engine)

    def held_out(self) -> list[Episode]:
        count, rollouts = self.settings.eval_episodes, self._guided()
        if not self.frozen:
            return play_held_out(self.tasks.held_out(count), rollouts, self.engine)
        tasks = self.tasks.held_out(max(1, count // self.settings.samples))
        self.engine.sampler.reset()
        episodes = Plan(0, tasks, rollouts, self.tasks, self.rollout_stages).play()
        require_some(episodes)
        return episodes

    def _guided(self) -> Rollouts:
        if LEARNED not in self.memory:
            return self.rollouts
        update = {"guidance": learned(self.memory, self.settings)}
        return replace(self.rollouts, settings=self.rollouts.settings.model_copy(update=update))


@dataclass(frozen=True)
class Logged:
    """Episodes from a log."""

    dataset: OfflineDataset
    stages: Sequence[Stage]

    def update(self, number: int, memory: dict[str, Any]) -> Updated:
        batch = self.dataset.training(number)
        episodes, metrics = through(self.stages, batch)
        if not any(key.endswith("grad_norm") for key in metrics):
            log.warning("Update %d found nothing to learn from in its batch of the log.", number)
        counts = {"episodes": len(batch), "steps": sum(len(e.own_steps) for e in batch)}
        return episodes, {"update": number} | counts | metrics

    def held_out(self) -> list[Episode]:
        return self.dataset.held_out()


def play_held_out(tasks: Sequence[Task], rollouts: Rollouts, engine: Engine) -> list[Episode]:
    """Play the tasks, with the same random draws each time."""
    engine.sampler.reset()
    if (temperature := cast("TrainSettings", rollouts.settings).eval_temperature) is not None:
        rollouts = rollouts.at_temperature(temperature)
    episodes = rollouts.collect(tasks, 1, "held-out")
    require_some(episodes)
    return episodes
