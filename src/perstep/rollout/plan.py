"""How an update's episodes come to be played. A recipe's `rollout` stages each have a say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from perstep.core.episode import Episode
from perstep.core.protocols import Metrics
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Task, Tasks


@dataclass(frozen=True)
class Plan:
    """What an update is about to play. A stage changes it, plays it, and returns the episodes.

    Attributes:
        update: The update's number, from 1, or 0 for held-out tasks.
        tasks: One for each group.
        rollouts: The policy, the environment and the run's settings.
        supply: Where `again` gets more tasks.
        stages: The stages that have yet to have their say.
        round: How many times `again` has been called in this update.
        memory: Plain data that lasts from update to update, and is saved with each checkpoint.
        metrics: Added to the update's row.
        played: Every episode that the policy has played from its start, kept or not.
    """

    update: int
    tasks: Sequence[Task]
    rollouts: Rollouts
    supply: Tasks
    stages: Sequence[Callable[["Plan"], list[Episode]]] = ()
    round: int = 0
    memory: dict[str, Any] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    played: list[Episode] = field(default_factory=list)

    @property
    def label(self) -> str:
        name = f"u{self.update}" if self.update else "held-out"
        return f"{name}.{self.round}" if self.round else name

    def play(self, **changes: Any) -> list[Episode]:
        """Pass the plan, with these attributes changed, to the next stage, or else collect it."""
        plan = replace(self, **changes)
        if plan.stages:
            return plan.stages[0](replace(plan, stages=plan.stages[1:]))
        episodes = plan.rollouts.collect(plan.tasks, plan.rollouts.settings.samples, plan.label)
        self.played.extend(episodes)
        return episodes

    def again(self) -> Self:
        """Return the plan of one more round in this update, with as many other tasks."""
        tasks = self.supply.extra(self.update, self.round + 1, len(self.tasks))
        return replace(self, tasks=tasks, round=self.round + 1)

    def count(self, name: str, amount: float = 1) -> None:
        self.metrics[name] = self.metrics.get(name, 0) + amount
