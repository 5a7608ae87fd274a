"""T2PO: drawing a turn again when its uncertainty has stalled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from perstep import Episode, Policy, Step
from perstep.core import Message, Tool
from perstep.models import Act, Turn
from perstep.rollout import Plan, uncertainty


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

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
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

        with self.policy.conversation(seed, past) as draw:
            yield act
