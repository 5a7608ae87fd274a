"""Where a run's batches come from: an environment, or a log."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.protocols import Metrics, Part
from perstep.core.settings import TrainSettings
from perstep.engine.core import Engine
from perstep.rollout.groups import Rollouts
from perstep.rollout.guidance import LEARNED, learned
from perstep.rollout.plan import Plan
from perstep.rollout.remote import RemoteRollouts
from perstep.rollout.statistics import require_some
from perstep.rollout.tasks import Task, Tasks
from perstep.trainer.context import Context
from perstep.trainer.diagnostics import RolloutReport
from perstep.trainer.offline import OfflineDataset


class Loaded(NamedTuple):
    """An update's batch, and what makes its row of metrics from the stages' data and metrics."""

    data: Data
    report: Callable[[Data, Metrics], dict[str, Any]]


class Source(Protocol):
    """Data to learn from, and other data to be measured on."""

    def batch(self, number: int, context: Context) -> AbstractContextManager[Loaded]:
        """Yield the batch of an update. Within the block, stages can branch from its episodes."""

    def held_out(self, context: Context) -> Data:
        """Return data of tasks that no update has."""


@dataclass(frozen=True)
class RolloutSource:
    """Episodes that the policy plays, under any guidance that a stage has left in memory.

    A policy that is `frozen` plays held-out tasks as it does the others, for the models that learn.
    """

    settings: TrainSettings
    tasks: Tasks
    rollouts: Rollouts
    engine: Engine
    rollout_stages: Sequence[Part] = ()
    branches: bool = False
    frozen: bool = False

    @contextmanager
    def batch(self, number: int, context: Context) -> Iterator[Loaded]:
        tasks, memory = self.tasks.training(number, self.settings.tasks), context.get("memory")
        rollouts = self._guided(context)
        plan = Plan(number, tasks, rollouts, self.tasks, self.rollout_stages, memory=memory)
        if ahead := self.settings.compute.staleness:
            coming = range(number, min(number + ahead, self.settings.updates) + 1)
            batches = {f"u{n}": self.tasks.training(n, self.settings.tasks) for n in coming}
            cast("RemoteRollouts", self.rollouts).play_ahead(batches, self.settings.samples)
        self.engine.sampler.reset()  # an update must not depend on what was sampled before it
        with self.rollouts.snapshots() if self.branches else nullcontext():
            report = RolloutReport(plan, self.engine)
            episodes = plan.play()
            played = plan.played or episodes  # a stage may have played them by itself
            require_some(played)
            yield Loaded(Data(episodes), partial(report.row, played))

    def held_out(self, context: Context) -> Data:
        count, rollouts = self.settings.eval_episodes, self._guided(context)
        if not self.frozen:
            return Data(play_held_out(self.tasks.held_out(count), rollouts, self.engine))
        tasks = self.tasks.held_out(max(1, count // self.settings.samples))
        self.engine.sampler.reset()
        episodes = Plan(0, tasks, rollouts, self.tasks, self.rollout_stages).play()
        require_some(episodes)
        return Data(episodes)

    def _guided(self, context: Context) -> Rollouts:
        if not context.memory or LEARNED not in context.memory:
            return self.rollouts
        update = {"guidance": learned(context.memory, self.settings)}
        return replace(self.rollouts, settings=self.rollouts.settings.model_copy(update=update))


@dataclass(frozen=True)
class OfflineSource:
    """Batches from a log."""

    dataset: OfflineDataset

    @contextmanager
    def batch(self, number: int, context: Context) -> Iterator[Loaded]:
        data = self.dataset.training(number)

        def report(_: Data, measured: Metrics) -> dict[str, Any]:
            if not any(key.endswith("grad_norm") for key in measured):
                log.warning(
                    "Update %d found nothing to learn from in its batch of the log.", number
                )
            steps = sum(len(episode.own_steps) for episode in data.episodes)
            return {"update": number, "episodes": len(data.episodes), "steps": steps} | measured

        yield Loaded(data, report)

    def held_out(self, context: Context) -> Data:
        return self.dataset.held_out()


def play_held_out(tasks: Sequence[Task], rollouts: Rollouts, engine: Engine) -> list[Episode]:
    """Play the tasks, with the same random draws each time."""
    engine.sampler.reset()
    if (temperature := cast("TrainSettings", rollouts.settings).eval_temperature) is not None:
        rollouts = rollouts.at_temperature(temperature)
    episodes = rollouts.collect(tasks, 1, "held-out")
    require_some(episodes)
    return episodes
