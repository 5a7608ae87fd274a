"""Rollout stages that sample again where a sample would teach little."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode, Message, Step, Tool
from perstep.core.groups import groups, is_informative
from perstep.core.protocols import Act, Policy, Turn
from perstep.rollout.branch_points import uncertainty
from perstep.rollout.plan import Plan
from perstep.rollout.play import converse


def dynamic_sampling(plan: Plan, *, max_rounds: Annotated[int, Field(ge=1)] = 4) -> list[Episode]:
    """Play further tasks until the batch is full of groups whose returns differ. DAPO.

    If `max_rounds` are not enough, groups of equal returns fill it up.
    """
    wanted, played = len(plan.tasks), groups(plan.play())
    for _ in range(max_rounds - 1):
        if sum(map(is_informative, played)) >= wanted:
            break
        plan = plan.again()
        played += groups(plan.play())
    kept = sorted(played, key=is_informative, reverse=True)[:wanted]
    plan.count("groups_dropped", len(played) - len(kept))
    plan.count("groups_flat", len(kept) - sum(map(is_informative, kept)))
    return [episode for group in kept for episode in group]


def uncertainty_resampling(
    plan: Plan,
    *,
    min_change: Annotated[float, Field(ge=0)] = 0.3,
    max_redraws: Annotated[int, Field(ge=0)] = 2,
) -> list[Episode]:
    """Draw a turn again before it is executed, if 0 < |H - the last turn's| < min_change. T2PO."""
    plan.count("redrawn", 0)
    policy = _Redrawing(
        plan.rollouts.policy, min_change, max_redraws, lambda: plan.count("redrawn")
    )
    return plan.play(rollouts=replace(plan.rollouts, policy=policy))


@dataclass(frozen=True)
class _Redrawing:
    policy: Policy
    min_change: float
    max_redraws: int
    count: Callable[[], None]

    def conversation(self, seed: int) -> AbstractContextManager[Act]:
        return self.resume(seed, ())

    @contextmanager
    def resume(self, seed: int, past: Sequence[Turn]) -> Iterator[Act]:
        taken = [turn.step for turn in past if turn.step.tokens]

        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            step = await draw(messages, tools, choices)
            for _ in range(self.max_redraws if taken else 0):
                if not 0 < abs(uncertainty(step) - uncertainty(taken[-1])) < self.min_change:
                    break
                self.count()
                step = await draw(messages, tools, choices)
            taken.append(step)
            return step

        with converse(self.policy, seed, past) as draw:
            yield act
