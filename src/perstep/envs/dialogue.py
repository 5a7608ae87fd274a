"""A conversation with a simulated user whose goal the policy must find out, and meet."""

from copy import copy, deepcopy
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, Field

from perstep.core.errors import InputError
from perstep.core.protocols import Action
from perstep.envs import checks, hooks, leaks, replies
from perstep.envs.base import Result, Start, TaskRow, digest
from perstep.envs.user import SimulatedUser, Who


class Scenario(TaskRow):
    goal: str = Field(min_length=1, validation_alias=AliasChoices("goal", "instruction"))
    prompt: str = Field("", validation_alias=AliasChoices("prompt", "opening", "question"))
    system: str | None = None
    progress: float = Field(0.0, ge=0, lt=1)


class Dialogue:
    """r_t = p_t - p_(t-1), p being the user's progress towards its goal; the outcome is the last p.

    The hidden goal is ColBench's, the state that pays each turn EIBench's, and the patience that
    runs out EvolIF's.

    Args:
        user: A model, or a function, that plays the user.
        patience: The user leaves after so many turns in a row that bring no new best progress.
        check: A function that scores the conversation so far, in place of the user.
        system: The policy's system prompt, for tasks with none of their own.
    """

    provides = ("step-rewards",)

    defaults: ClassVar[dict[str, Any]] = {"max_steps": 10, "step_timeout": 600}

    def __init__(
        self,
        user: Who,
        patience: Annotated[int, Field(ge=1)] = 3,
        check: hooks.Hook | None = None,
        system: str | None = None,
    ) -> None:
        self._user, self._system = SimulatedUser(user, patience), system
        self._check = hooks.loaded(check, "check") if check else None

    def preflight(self, tasks: list[Any]) -> None:
        for number, (row, task) in enumerate(zip(tasks, Scenario.all(tasks), strict=True), 1):
            if leaks.mentions(f"{task.system or self._system or ''}\n{task.prompt}", task.goal):
                raise InputError(
                    f"env.data, task {number}: its prompt or system prompt quotes the goal, "
                    "which the policy must not see"
                )
            self._user.preflight(row, task.goal)
            if self._check:
                checks.bound(self._check, row, [], reply="", messages=[], goal="")

    async def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._row, task = options["task"], Scenario.of(options["task"])
        self._goal, sample = task.goal, options.get("sample", 0)
        said = await self._user.begin(
            self._row, task.goal, seed, sample, task.prompt, task.progress
        )
        shown, info = self._shown(said)
        known = {"system": task.system or self._system, "reference": {"goal": task.goal}}
        return shown, info | known | {"outcome": None}

    async def step(self, action: Action) -> Result:
        user, before = self._user, self._user.progress
        reply = replies.words(action)
        heard = [*user.messages, {"role": "assistant", "content": reply}]
        said = await user.hear(reply)
        outcome, notes = user.facts["satisfaction"], []
        if self._check:
            offered = {"reply": reply, "messages": deepcopy(heard), "goal": self._goal}
            check = checks.bound(
                self._check, self._row, getattr(action, "transcript", ()), **offered
            )
            mark = checks.Mark.of(await hooks.call(check))
            outcome, notes = mark.score, [mark.text] if mark.text else []
        met = outcome is not None and outcome >= 1
        if not (met or user.done or user.patience):
            notes.append("The user ran out of patience.")
        shown, info = self._shown(None if met else said)
        info |= user.facts | {"outcome": outcome, "feedback": notes}
        return shown, user.progress - before, shown is None, False, info

    def fork(self, seed: int) -> Self:
        twin = copy(self)
        twin._user = self._user.fork(seed)
        return twin

    def _shown(self, said: str | None) -> tuple[str | None, dict[str, Any]]:
        """Hide any quotation of the goal, unless the policy has found those words itself."""
        user, goal = self._user, self._goal
        own = "\n".join(m["content"] for m in user.messages if m["role"] == "assistant")
        is_out = leaks.is_short(goal) and leaks.mentions(own, goal)
        shown = said if said is None or is_out else leaks.masked(said, [goal], own)
        state = digest(goal, user.state)
        return shown, {"state": state, "leaked": int(shown != said)}
