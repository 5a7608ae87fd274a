"""A task of one turn, which can be tried again and again: a row and a check, or an environment."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import AfterValidator, AliasChoices, Field

from perstep.core.arguments import choose, settings_of
from perstep.core.episode import Messages, text_of
from perstep.core.errors import InputError
from perstep.core.loading import name_of
from perstep.core.protocols import Action, Part
from perstep.core.registry import ENVIRONMENTS
from perstep.envs import answers, checks, hooks, replies
from perstep.envs.base import TaskRow


class Posed(NamedTuple):
    """A task as it was set, and what set it."""

    observation: Any
    info: dict[str, Any]
    seed: int
    options: dict[str, Any]

    @property
    def text(self) -> str:
        return text_of(self.observation)


class Tried(NamedTuple):
    """The verdict on an attempt. `report` is what the policy may be told of it."""

    score: float
    success: bool
    report: str
    info: dict[str, Any]


class Prompted(TaskRow):
    prompt: Annotated[str, Field(min_length=1)] | Annotated[Messages, Field(min_length=1)] = Field(
        validation_alias=AliasChoices("prompt", "question", "problem", "messages")
    )
    answer: Any = None
    system: str | None = None


class Answered(Prompted):
    answer: str = Field(min_length=1)


class Checked:
    """A row's prompt, and a function that scores the reply."""

    def __init__(self, check: str | Part) -> None:
        self._check = checks.find(check)
        self._row = Answered if check in list(checks.BUILTIN) else Prompted

    def preflight(self, tasks: list[Any]) -> None:
        self._row.all(tasks)
        checks.require(self._check)
        for task in tasks:
            self._bound(task, Action(""))

    async def pose(self, seed: int, options: dict[str, Any]) -> Posed:
        task = self._row.of(options["task"])
        return Posed(task.prompt, {"system": task.system, "reference": task.answer}, seed, options)

    async def attempt(self, posed: Posed, action: Action) -> Tried:
        check = self._bound(posed.options["task"], action)
        mark = checks.Mark.of(await hooks.call(check))
        info: dict[str, Any] = {"feedback": mark.text, "turn_score": mark.score}
        info |= {} if mark.answer is None else {"answer": mark.answer}
        info |= {"criteria": mark.criteria} if mark.criteria else {}
        return Tried(mark.score, mark.score >= 1, mark.text or "", info)

    def secrets(self, golds: list[str]) -> list[str]:
        """A row's answer may be a worked solution, whose result is a secret of its own."""
        return [*golds, *map(answers.gold_answer, golds)]

    def _bound(self, row: Any, action: Action) -> Any:
        offered = {"reply": replies.words(action), "prompt": self._row.of(row).prompt}
        return checks.bound(self._check, row, getattr(action, "transcript", ()), **offered)


def _made(given: str | Part | Mapping[str, Any]) -> tuple[Any, Part, dict[str, Any]]:
    """Return an environment's name, its class and its checked settings."""
    settings = dict(given) if isinstance(given, Mapping) else {"name": given}
    if not (name := settings.pop("name", None)):
        raise InputError('env.inner needs a name, as in {name="math"}')
    make = hooks.loaded(name, "environment", ENVIRONMENTS)
    if hasattr(make, "score_group"):
        raise InputError(f"{name} scores whole groups, so it cannot be env.inner")
    chosen = choose(settings_of(make), settings, "env.inner.")
    return name, make, {key: chosen[key] for key in settings}


def _placed(given: dict[str, Any]) -> dict[str, Any]:
    name, _, settings = _made(given)
    return {"name": name_of(name) if isinstance(name, str) else name} | settings


InnerGiven: TypeAlias = Annotated[dict[str, Any], AfterValidator(_placed)] | hooks.Hook


class Inner:
    """Another environment. Each attempt is the one step of a new instance."""

    def __init__(self, given: str | Part | Mapping[str, Any]) -> None:
        _, make, settings = _made(given)
        self.make = partial(make, **settings)

    def preflight(self, tasks: list[Any]) -> None:
        if hasattr(self.make.func, "preflight"):
            self.make().preflight(tasks)

    async def pose(self, seed: int, options: dict[str, Any]) -> Posed:
        async with self.started(seed, options) as (_, _, observation, info):
            return Posed(observation, info, seed, options)

    async def attempt(self, posed: Posed, action: Action) -> Tried:
        async with self.started(posed.seed, posed.options) as (env, call, observation, _):
            if observation != posed.observation:
                raise InputError("env.inner set another task from the same seed")
            seen, reward, terminated, truncated, info = await call(partial(env.step, action))
        if not (terminated or truncated):
            raise InputError("env.inner must end after one step, but went on")
        info = dict(info or {})
        score = checks.Mark.of(info.get("outcome", reward)).score
        success = score >= 1 if info.get("success") is None else bool(info["success"])
        return Tried(score, success, text_of(seen), {"turn_score": score} | info)

    def secrets(self, golds: list[str]) -> list[str]:
        return golds

    @asynccontextmanager
    async def started(
        self, seed: int, options: dict[str, Any]
    ) -> AsyncIterator[tuple[Any, hooks.Caller, Any, dict[str, Any]]]:
        """Yield a new instance, what calls it, and what its `reset` returned."""
        call, env = hooks.Caller(), None
        try:
            env = await call(self.make)
            observation, info = await call(partial(env.reset, seed=seed, options=deepcopy(options)))
            yield env, call, observation, dict(info or {})
        finally:
            await call.finish(getattr(env, "close", None))
