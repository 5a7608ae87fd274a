"""Lessons that a teacher writes: by playing under checks, or after the pattern of good examples."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from perstep.core.decisions import Decision, decisions
from perstep.core.episode import Episode, Message, Step, Tool, text_of
from perstep.core.errors import InputError
from perstep.core.loading import PartName, describe
from perstep.core.protocols import Act, Chat, Metrics, Part, Policy
from perstep.core.steps import action_message, calls
from perstep.envs import checks, hooks, replies
from perstep.envs.apis import again
from perstep.envs.schemas import call_fault
from perstep.envs.tools import UNREADABLE
from perstep.judges.llm.client import JudgeClient
from perstep.judges.llm.render import Block
from perstep.models.teacher import ChatPolicy
from perstep.rollout.plan import Plan
from perstep.transforms.lessons import exchange, imitated, weight_of

_MERITS = "The {0} above is a very good one. Say what makes it so, as advice for writing others."
_REQUEST = (
    "Write a new request, as a user would send it. Follow the advice, but take another subject "
    "than the example's. It is number {0} of a series, so avoid the obvious. Write nothing else."
)
_IMPROVE = "Improve the reply by whatever of the advice applies to it. Write only the new reply."


def demonstrations(
    plan: Plan,
    chat: Chat,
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
    teacher = _Checked(ChatPolicy(chat, plan.rollouts.settings), check, rewrites, plan)
    return plan.play(rollouts=replace(plan.rollouts, policy=teacher))


@dataclass(frozen=True)
class _Checked:
    policy: Policy
    check: Part | None
    rewrites: int
    plan: Plan

    @contextmanager
    def conversation(self, seed: int) -> Iterator[Act]:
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


def like_the_seeds(
    episodes: list[Episode], chat: Chat, *, variants: Annotated[int, Field(ge=1)] = 10
) -> tuple[list[Episode], Metrics]:
    """Write `variants` new exchanges for each imitated first turn. Reference-Level Feedback.

    What makes a seed's request and reply good is asked once. The first answer guides each new
    request, and the second the revision of its reply. Neither is in a lesson.
    """
    client = JudgeClient(chat, "like_the_seeds")
    firsts = (next(decisions(episode)) for episode in episodes if episode.steps)
    seeds = [seed for seed in firsts if weight_of(seed.step) and seed.ends_turn]
    written = client.each(lambda seed: _variants(client, seed, variants), seeds)
    lessons = [imitated(lesson) for some in written for lesson in some]
    client.report(episodes, [])
    return episodes + lessons, {"seeds": len(seeds), "lost": len(seeds) * variants - len(lessons)}


async def _variants(client: JudgeClient, seed: Decision, count: int) -> list[Episode]:
    """A request that repeats another, or whose reply could not be had, is left out."""
    system = [message for message in seed.prompt if message.get("role") == "system"]
    asked = text_of([message for message in seed.prompt if message not in system])

    async def ask(question: str, draw: int | None = None, **shown: str) -> str:
        blocks = "".join(str(Block(tag, text)) for tag, text in shown.items())
        return replies.words(await client.reply([_user(blocks + question)], draw) or {})

    async def answered(request: str) -> list[Episode]:
        prompt = [*system, _user(request)]
        draft = replies.words(await client.reply(prompt) or {})
        reply = draft and await ask(_IMPROVE, request=request, reply=draft, advice=on_reply)
        return [exchange(seed.episode, "like_the_seeds", prompt, reply)] if reply else []

    on_request, on_reply = await asyncio.gather(
        ask(_MERITS.format("request"), request=asked),
        ask(_MERITS.format("reply"), request=asked, reply=seed.step.text),
    )
    if not (on_request and on_reply):
        return []
    requests = await asyncio.gather(
        *(ask(_REQUEST.format(n + 1), n, example=asked, advice=on_request) for n in range(count))
    )
    new = (request for request in dict.fromkeys(requests) if request not in ("", asked))
    return [lesson for some in await asyncio.gather(*map(answered, new)) for lesson in some]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
