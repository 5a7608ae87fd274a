"""Feedback-guided regeneration: a retry begins with the feedback, and is preferred if better."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import TYPE_CHECKING

from perstep import Data, Episode, InputError, Model, PreferencePair, Request, Step, text_of
from perstep.core import RETRY_PROMPT, Message, Tool, action_message, played
from perstep.judges import as_data
from perstep.models import Act, Turn
from perstep.rollout import Plan
from perstep.transforms import as_first, turn_score

if TYPE_CHECKING:
    from perstep.engine import Engine


def feedback_first(plan: Plan, engine: "Engine") -> list[Episode]:
    """Have each later attempt begin with the feedback, as if the policy had thought of it."""
    from perstep.models import LocalModel

    policy = _Prompted(LocalModel(engine, plan.rollouts.settings))
    return plan.play(rollouts=replace(plan.rollouts, policy=policy))


@dataclass(frozen=True)
class _Prompted:
    """The opening is context: it is in the step's ids, and the environment never reads it."""

    policy: Model

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
        turns = count()

        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            if choices:
                raise InputError("feedback can open a reply in free text, but not a choice")
            said = as_data(text_of(messages[-1]).removesuffix(RETRY_PROMPT).strip())
            start = f"<feedback>{said}</feedback>\n" if (turn := next(turns)) else ""
            step = await self.policy.generate(
                Request(messages, tools, seed=seed, start=start, draw=turn)
            )
            reply = action_message(step)
            if start and (content := reply.get("content")):
                step.action = reply | {"content": content.partition("</feedback>")[2].lstrip()}
            return step

        yield act


def improvements(episodes: list[Episode]) -> Data:
    """Prefer an attempt to the one before it if it scored higher, both under the first prompt."""
    pairs = [
        PreferencePair(as_first(episode, after), as_first(episode, before))
        for episode in played(episodes)
        for before, after in pairwise(episode.steps[max(0, episode.shared - 1) :])
        if turn_score(after) > turn_score(before) and after.text != before.text
    ]
    return Data(episodes, pairs=pairs)
