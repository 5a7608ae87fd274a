"""A model with a search around it, for `run`, for `serve` and for Python."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from perstep.api.rollouts import policy_of
from perstep.config import as_trained
from perstep.core import threads
from perstep.core.arguments import DEVICE
from perstep.core.episode import Episode, Message, Step, Tool
from perstep.core.errors import InputError, needs_extras, require_known
from perstep.core.loading import part_name
from perstep.core.protocols import Part, Policy, Turn
from perstep.core.settings import ModelSettings, PolicySettings, RunSettings
from perstep.models.base import Prompt, Writer
from perstep.pipeline.judging import steered_by
from perstep.pipeline.pipeline import Pipeline
from perstep.rollout.echoes import news
from perstep.search.replies import failure, reply
from perstep.search.session import SearchPlan

S = TypeVar("S", bound=PolicySettings)


class SteerSettings(PolicySettings, ModelSettings):
    """The settings of `perstep.steer`, beside those of its search."""


def team_of(
    method: Pipeline, chosen: Mapping[str, Any], settings: PolicySettings, policy: Policy
) -> tuple[SearchPlan, Policy]:
    """Return a search's team, and the policy as that uses it. The judges borrow its model."""
    local: Any = policy
    lenders: dict[str, Part] = {}
    if hasattr(policy, "engine"):
        from perstep.models.local_chat import LocalChat

        local = local.eager()
        lenders |= {"engine": lambda: local.engine, "chat": lambda: LocalChat(local.engine, local)}
    else:
        from perstep.models.server.helper import ServerChat

        lenders["chat"] = lambda: ServerChat(local.server, lambda: False, local.chat_format)
        fixed = (getattr(stage, "settings", {}) for stage in method.recipe.stages)
        named = (given.get("reward_model") for given in (*fixed, chosen))
        if folder := next(filter(None, named), None):
            with needs_extras():
                from perstep.models.reward_inputs import open_reward
            lenders["engine"] = lambda: open_reward(str(folder), cast("ModelSettings", settings))
    return method.team(chosen, local, settings, lenders), local


@dataclass(frozen=True)
class Steering:
    """A model that searches for each reply. Nothing that it drafts is executed."""

    team: SearchPlan
    policy: Writer

    @classmethod
    def opened(cls, kind: type[S], given: Mapping[str, Any]) -> tuple[Self, S]:
        """Check the settings of `kind`, of the search and of its judge, and load the models."""
        values = dict(given)
        method = Pipeline(
            steered_by(values.pop("search", None), values.pop("judge", None)), learns=True
        )
        require_known(values, {*method.offered, *kind.model_fields})
        own = {key: values[key] for key in method.offered if key in values}
        values = {key: value for key, value in values.items() if key == DEVICE or key not in own}
        if own.setdefault("level", "reply") != "reply":
            raise InputError("there is no environment here, so a search can only be by the reply")
        usual = {k: v for k, v in method.run_defaults.items() if k in kind.model_fields}
        usual |= as_trained(values.get("model"), kind, values)
        chosen, settings = method.choose(own), kind.checked(usual | values)
        if inspect.isclass(method.strategy):
            raise InputError(f"{method.recipe.name} works only within `perstep run`")
        team, policy = team_of(method, chosen, settings, policy_of(cast("RunSettings", settings)))
        return cls(team, cast("Writer", policy)), settings

    def __call__(
        self,
        messages: str | Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        choices: Sequence[str] | None = None,
        seed: int = 0,
    ) -> Step:
        """Return the reply, with the judge's feedback, and in `meta["search"]` what it took."""
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        try:
            shown = Episode(messages=list(given), steps=[]).messages
        except ValueError as error:
            raise InputError("give a text, or messages such as {'role', 'content'}") from error
        if not shown or not all("role" in message for message in shown):
            raise InputError("give a text, or messages such as {'role', 'content'}")
        prompt = Prompt(shown, tools, choices, seed, _turns(shown, list(tools)))
        return threads.run(self._reply(prompt), patience=3600)

    def with_sampling(self, **changes: Any) -> Self:
        """Return it with other sampling settings."""
        writers = self.team.writers

        async def changed(name: str | None) -> Writer:
            return (await writers(name)).with_sampling(**changes)

        return replace(self, team=replace(self.team, writers=changed))

    def call_lead(self, name: str | None, messages: list[Message], tools: list[Tool]) -> str:
        if not hasattr(self.policy, "call_lead"):
            raise InputError("behind a search, only a local model can be made to call a tool")
        return str(self.policy.call_lead(name, messages, tools))

    async def reply(
        self,
        past: Sequence[Turn],
        messages: list[Message],
        tools: list[Tool],
        seed: tuple[int, int],
        start: str = "",
        watch: Callable[[Message], None] | None = None,
    ) -> Step:
        """Answer a request to `perstep serve`. Nothing is shown before the search has ended."""
        turns = past or _turns(messages, tools)
        return await self._reply(Prompt(messages, tools, None, hash(seed), turns, start=start))

    async def _reply(self, prompt: Prompt) -> Step:
        step, result = await reply(self.team, prompt)
        if not step:
            raise failure(result)
        return step


def steer(
    search: str | Part,
    *,
    judge: str | Path | Part | None = None,
    model: str | Path | None = None,
    **settings: Any,
) -> Steering:
    """Return a function from messages, and any tools, to the reply that a search chose.

    It raises `perstep.RefusedError` if a gate holds the reply back, or the budget allows none.

    Args:
        search: A search from `perstep methods`, a recipe file, or a strategy.
        judge: What scores the drafts, in place of the search's own judges.
        model: A hub name, a model or adapter folder, a run folder, or a server's URL.
        **settings: Such as `branches` and `budget_tokens`; see docs/steering.md.
    """
    named = {"search": search, "judge": judge, "model": model}
    given = {k: part_name(v) for k, v in named.items() if v is not None}
    return Steering.opened(SteerSettings, given | settings)[0]


def _turns(messages: list[Message], tools: list[Tool]) -> list[Turn]:
    """Return a conversation's earlier replies, each with what answered it."""
    places = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    return [
        Turn(messages[:n], tools, Step(action=messages[n], observation=news(messages[n:end])))
        for n, end in zip(places, [*places[1:], len(messages)], strict=False)
    ]
