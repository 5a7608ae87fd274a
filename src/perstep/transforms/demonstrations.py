"""Making demonstrations: a teacher plays, and writes each step again until it passes its checks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode, Message, Step, Tool
from perstep.core.errors import InputError
from perstep.core.loading import PartName, describe
from perstep.core.protocols import Part
from perstep.core.steps import action_message, calls
from perstep.envs import checks, hooks, replies
from perstep.envs.apis import again
from perstep.envs.schemas import call_fault
from perstep.envs.tools import UNREADABLE
from perstep.models.base import Act, Model, Policy, Turn
from perstep.models.teacher import TeacherPolicy
from perstep.rollout.plan import Plan


def demonstrations(
    plan: Plan,
    chat: Model,
    *,
    step_check: PartName | None = None,
    rewrites: Annotated[int, Field(ge=0)] = 2,
) -> list[Episode]:
    """Have a teacher play, and write each step again until it passes its checks. Data Turnstile.

    Drafts and errors are shown to the teacher alone. A step that never passes is only context.
    """
    check = checks.find(step_check) if step_check else None
    if check:
        hooks.by_name(check, None, reply="", calls=[], messages=[], tools=[])
    teacher = _Checked(TeacherPolicy(chat, plan.rollouts.settings), check, rewrites, plan)
    return plan.play(rollouts=replace(plan.rollouts, policy=teacher))


@dataclass(frozen=True)
class _Checked:
    policy: Policy
    check: Part | None
    rewrites: int
    plan: Plan

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            shown = messages
            for tried in range(self.rewrites + 1):
                self.plan.count("rewritten", tried > 0)
                step = await write(shown, tools, choices)
                if not (error := await self._fault(step, messages, tools, choices)):
                    break
                shown = [*shown, *again(step.text, error)]
            step.train = not error
            self.plan.count("refused", not step.train)
            return step

        with self.policy.conversation(seed) as write:
            yield act

    async def _fault(
        self, step: Step, messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
    ) -> str | None:
        made, reply = calls(step), replies.words(action_message(step))
        if choices and step.text not in choices:
            return f"it must be one of: {', '.join(choices)}"
        if tools and replies.is_garbled(reply):
            return UNREADABLE
        if not made and not reply:
            return "it is empty"
        if (
            errors := "\n".join(filter(None, (call_fault(c, tools) for c in made)))
        ) or not self.check:
            return errors or None
        given = {"reply": reply, "calls": [call._asdict() for call in made], "tools": tools}
        try:
            result = await hooks.call(hooks.by_name(self.check, None, messages=messages, **given))
        except Exception as error:
            raise InputError(f"step_check raised {describe(error)}") from error
        mark = checks.Mark.of(result)
        return None if mark.score >= 1 else mark.text or "it failed a check"
