"""Trying again with the feedback at the start of the policy's own reply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

from perstep.core.episode import Episode, Message, Step, Tool, text_of
from perstep.core.errors import InputError
from perstep.core.protocols import Act
from perstep.core.steps import action_message
from perstep.engine.core import Engine
from perstep.envs.retry import AGAIN
from perstep.judges.llm.render import as_data
from perstep.models.local import LocalPolicy
from perstep.rollout.plan import Plan


def feedback_first(plan: Plan, engine: Engine) -> list[Episode]:
    """Have each later attempt begin with the feedback, as if the policy had thought of it."""
    policy = _Prompted(LocalPolicy(engine, plan.rollouts.settings))
    return plan.play(rollouts=replace(plan.rollouts, policy=policy))


@dataclass(frozen=True)
class _Prompted:
    """The opening is context: it is in the step's ids, and the environment never reads it."""

    policy: LocalPolicy

    @contextmanager
    def conversation(self, seed: int) -> Iterator[Act]:
        turns = count()

        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            if choices:
                raise InputError("feedback can open a reply in free text, but not a choice")
            said = as_data(text_of(messages[-1]).removesuffix(AGAIN).strip())
            start = f"<feedback>{said}</feedback>\n" if (turn := next(turns)) else ""
            step = await self.policy.reply((), messages, tools, (seed, turn), start)
            reply = action_message(step)
            if start and (content := reply.get("content")):
                step.action = reply | {"content": content.partition("</feedback>")[2].lstrip()}
            return step

        yield act
