"""A model with a search around it, for `run`, for `serve` and for Python."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from perstep.api.rollouts import policy_of
from perstep.config.trained import as_trained
from perstep.core import threads
from perstep.core.episode import Episode, Message, Step, Tool
from perstep.core.errors import InputError, needs_extras, require_known
from perstep.core.loading import part_name
from perstep.core.protocols import Part
from perstep.core.settings import ModelSettings, PolicySettings, RunSettings
from perstep.models.base import Model, Request, Turn
from perstep.pipeline.judging import steered_by
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.searches import search_plan
from perstep.rollout.echoes import news
from perstep.search.replies import failure, reply
from perstep.search.session import SearchPlan
from perstep.trainer.context import Context

S = TypeVar("S", bound=PolicySettings)


class SteerSettings(PolicySettings, ModelSettings):
    """The settings of `perstep.steer`, beside those of its search."""


def plan_of(
    method: Pipeline, chosen: Mapping[str, Any], settings: PolicySettings, model: Model
) -> tuple[SearchPlan, Model]:
    """Return a search's plan, and the model as that uses it. The judges share that model."""
    engine: Callable[[], Any] | None = None
    if hasattr(model, "engine"):
        local = model = cast("Any", model).eager()
        engine = partial(getattr, local, "engine")
    elif folders := [f for slot in method.slots if (f := slot.values(chosen).get("reward_model"))]:
        with needs_extras():
            from perstep.models.reward_inputs import open_reward

        engine = partial(open_reward, str(folders[0]), cast("ModelSettings", settings))
    context = Context(engine=engine, chat=lambda: model)
    return search_plan(method.slots, chosen, model, settings, context), model


@dataclass(frozen=True)
class Steering(Model):
    """A model that searches for each reply. Nothing that it drafts is executed."""

    plan: SearchPlan
    policy: Model

    @classmethod
    def opened(cls, kind: type[S], given: Mapping[str, Any]) -> tuple[Self, S]:
        """Check the settings of `kind`, of the search and of its judge, and load the models."""
        values = dict(given)
        method = Pipeline(
            steered_by(values.pop("search", None), values.pop("judge", None)), learns=True
        )
        require_known(values, {*method.offered, *kind.model_fields})
        chosen = method.take(values := {"level": "reply"} | values)
        if method.only("search").values(chosen)["level"] != "reply":
            raise InputError("there is no environment here, so a search can only be by the reply")
        usual = {k: v for k, v in method.run_defaults.items() if k in kind.model_fields}
        usual |= as_trained(values.get("model"), kind, values)
        settings = kind.checked(usual | values)
        if inspect.isclass(method.only("search").function):
            raise InputError(f"{method.recipe.name} works only within `perstep run`")
        plan, policy = plan_of(method, chosen, settings, policy_of(cast("RunSettings", settings)))
        return cls(plan, policy), settings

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
        prompt = Request(shown, tools, choices, seed, _turns(shown, list(tools)))
        return threads.run(self._reply(prompt), patience=3600)

    def with_sampling(self, **changes: Any) -> Self:
        """Return it with other sampling settings."""
        models = self.plan.models

        async def changed(name: str | None) -> Model:
            return (await models(name)).with_sampling(**changes)

        return replace(self, plan=replace(self.plan, models=changed))

    async def generate(self, request: Request) -> Step:
        """Nothing is shown to `watch`, since no draft is certain before the search has ended."""
        turns = request.past or _turns(request.messages, list(request.tools))
        plain = request._replace(seed=hash(request.seeds), past=turns, watch=None, draw=None)
        return await self._reply(plain)

    async def _reply(self, prompt: Request) -> Step:
        step, result = await reply(self.plan, prompt)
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
        **settings: Such as `branches` and `budget_tokens`; see `perstep docs steering`.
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
