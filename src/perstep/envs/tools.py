"""An agent with the user's own tools: Python functions, or an MCP server."""

import asyncio
from collections.abc import Callable
from copy import copy
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeAlias

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from perstep.core import threads
from perstep.core.episode import Message, Messages, canonical, text_of
from perstep.core.errors import InputError, log, unknown
from perstep.core.loading import located, name_of
from perstep.core.protocols import Action, Part
from perstep.core.steps import Call, calls, is_error
from perstep.envs import checks, hooks, leaks, replies
from perstep.envs.base import Result, Start, TaskRow, Texts, digest, in_task, lacking
from perstep.envs.expected import Expected, objections, tally
from perstep.envs.functions import Functions
from perstep.envs.mcp_client import Address, Server, is_command
from perstep.envs.toolbox import Made, RefusalError, Toolbox
from perstep.envs.user import SimulatedUser, Who
from perstep.formats.values import nested

UNREADABLE = "Error: a tool call could not be read. Check its syntax, and call again."


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str | Path) or callable(given) else given


def _placed(name: str | Path) -> str:
    """Return a name under which a file, a function or a class is found from any folder."""
    return located(name) if str(name).endswith(".py") else name_of(str(name))


_Source: TypeAlias = Annotated[str | Path, AfterValidator(_placed)] | Callable[..., Any]


class ToolsTask(TaskRow):
    """A row of `env.data`. Its `answer`, `outputs` and `actions` are the reference."""

    prompt: str | Messages | None = Field(
        None, validation_alias=AliasChoices("prompt", "question", "messages")
    )
    system: str | None = None
    follow_ups: Texts | None = None
    goal: str | None = Field(None, validation_alias=AliasChoices("goal", "instruction"))
    answer: str | None = None
    outputs: Texts | None = None
    actions: Annotated[list[Expected] | None, BeforeValidator(nested)] = None

    @property
    def asked(self) -> str:
        """What the user has said in the prompt."""
        if isinstance(self.prompt, list):
            return text_of([message for message in self.prompt if message.get("role") == "user"])
        return self.prompt or ""

    @property
    def reference(self) -> dict[str, Any]:
        return self.model_dump(include={"actions", "outputs", "answer"}, exclude_none=True)


class Tools:
    """The agent calls tools until it replies in words. Then the user answers, or it is scored.

    A step earns 1/n for each of the task's n reference calls that it is the first to make.

    Args:
        tools: Functions, files of them, and at most one class, whose instance is an episode's own.
        mcp: In place of `tools`, an MCP server's command or URL.
        mcp_variables: The environment variables that the command gets, beyond `PATH` and the like.
        read_only: The names, or globs, of the tools that change nothing.
        check: A function that scores the episode, in place of the task's reference.
        user: A model, or a function, that plays the user.
        patience: The user leaves after so many replies in a row that bring no new best progress.
        system: The policy's system prompt, for tasks with none of their own.
    """

    defaults: ClassVar[dict[str, Any]] = {"max_steps": 20, "step_timeout": 300}
    side_effects = True  # copying a tool does not copy what it calls

    def __init__(
        self,
        tools: Annotated[list[_Source], BeforeValidator(_listed)] | None = None,
        mcp: Address | None = None,
        mcp_variables: Texts | None = None,
        read_only: Texts | None = None,
        check: hooks.Hook | None = None,
        user: Who | None = None,
        patience: Annotated[int, Field(ge=1)] = 5,
        system: str | None = None,
    ) -> None:
        if bool(tools) == bool(mcp):
            raise InputError("give one of env.tools=FILE.py and env.mcp=COMMAND_OR_URL")
        if mcp_variables and not (mcp and is_command(mcp)):
            raise InputError("env.mcp_variables has no use unless env.mcp is a command")
        self._check: Part | None = checks.find(check) if check else None
        self._user = SimulatedUser(user, patience) if user else None
        others = [self._check, self._user.function if self._user else None]
        self._box: Toolbox = (
            Server(mcp, mcp_variables or ()) if mcp else Functions(_listed(tools), others)
        )
        self._read_only, self._system = _listed(read_only) or [], system

    def preflight(self, tasks: list[Any]) -> None:
        parsed = ToolsTask.all(tasks)
        threads.run(self._box.survey(), patience=600)
        if not (names := self._box.schemas):
            raise InputError("there are no tools to call")
        for glob in self._read_only:
            if not any(fnmatchcase(name, glob) for name in names):
                raise InputError(f"env.read_only: {unknown('tool', glob, names)}")
        if self._check:
            checks.require(self._check)
        for number, (row, task) in enumerate(zip(tasks, parsed, strict=True), 1):
            with in_task(number):
                self._inspect(row, task)
        if unscored := sum(not (self._is_checked(task) or self._user) for task in parsed):
            log.warning(
                "%d tasks have no answer, outputs or actions, and there is no env.check: "
                "their outcomes will be unknown.",
                unscored,
            )

    async def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._row, self._task = options["task"], ToolsTask.of(options["task"])
        task, self._draws = self._task, (seed, options.get("sample", 0))
        await self._box.open(self._row, *self._draws)
        self._expected = [wanted.completed(self._box) for wanted in task.actions or ()]
        self._made: tuple[Made, ...] = ()
        self._unsaid, self._replies = task.outputs or [], 0
        self._last_reply, self._transcript = "", list[Message]()
        opening = task.prompt
        if self._user:
            first = await self._user.begin(self._row, task.goal, *self._draws, task.asked)
            opening = opening or first
        info = {
            "system": task.system or self._system,
            "tools": list(self._box.schemas.values()),
            "reference": task.reference or None,
            "outcome": 0.0 if self._is_checked(task) or self._user else None,  # if a limit ends it
        }
        return opening, info | {"state": await self._state()}

    async def step(self, action: Action) -> Result:
        wanted = calls({"tool_calls": action.tool_calls})
        self._transcript = list(getattr(action, "transcript", ()))
        is_garbled = replies.is_garbled(action)
        reply = replies.words(action)
        if not is_garbled:
            self._unsaid = [text for text in self._unsaid if not leaks.mentions(reply, text)]
        if not wanted and not is_garbled:
            self._last_reply = reply
            return await self._answer(reply)
        self._last_reply = ""
        before = len(tally(self._expected, self._made).missing)
        self._made += (made := await self._run_all(wanted))
        matched = before - len(tally(self._expected, self._made).missing)
        for call, done in zip(wanted, made, strict=True):  # in case a limit ends the episode here
            result = {"role": "tool", "tool_call_id": call.id, "content": done.result}
            self._transcript.append(result)
        shown = [call.result for call in made] + [UNREADABLE] * is_garbled
        info = {"state": await self._state(), "valid": not is_garbled and all(c.ok for c in made)}
        return shown, matched / max(len(self._expected), 1), False, False, info

    async def wrap_up(self) -> dict[str, Any]:
        """Let the check score what a limit ended. The 0 that stands otherwise could beat a miss."""
        if not self._check:
            return {}
        mark = await self._mark(self._last_reply)
        return {"outcome": mark.score, "feedback": mark.text}

    @property
    def fork(self) -> Callable[[int], Self] | None:
        """There is none unless the tools can be copied, so that branches replay instead."""
        return self._fork if self._box.forks else None

    async def close(self) -> None:
        await self._box.close()

    def _fork(self, seed: int) -> Self:
        twin = copy(self)
        twin._box, twin._user = self._box.fork(), self._user and self._user.fork(seed)
        return twin

    def _inspect(self, row: Any, task: ToolsTask) -> None:
        if not task.prompt and not self._user:
            raise InputError(lacking("prompt", row))
        self._box.preflight(row)
        for wanted in task.actions or ():
            wanted.completed(self._box)
        if self._user:
            if task.follow_ups:
                raise InputError("it has follow_ups, which cannot go with env.user")
            self._user.preflight(row, task.goal)
        if self._check:
            checks.bound(self._check, row, [], reply="", calls=[], tools=None)

    def _is_checked(self, task: ToolsTask) -> bool:
        return bool(self._check or task.answer or task.outputs or task.actions is not None)

    def _reads(self, name: str) -> bool:
        return name in self._box.read_only or any(fnmatchcase(name, g) for g in self._read_only)

    async def _run_all(self, wanted: list[Call]) -> tuple[Made, ...]:
        """Calls run in order, or side by side if none of them changes anything."""
        if not all(self._reads(call.name) for call in wanted):
            return tuple([await self._run(call) for call in wanted])
        running = [asyncio.create_task(self._run(call)) for call in wanted]
        try:
            return tuple(await asyncio.gather(*running))
        finally:
            for one in running:
                one.cancel()

    async def _run(self, call: Call) -> Made:
        name, arguments = call.name, call.arguments
        try:
            if name not in self._box.schemas:
                raise RefusalError(unknown("tool", name, self._box.schemas))
            if not isinstance(arguments, dict):
                raise RefusalError(f"the arguments of {name} must be a JSON object")
            arguments = self._box.completed(name, arguments)
            result = await self._box.run(name, call.arguments)
        except RefusalError as refusal:
            return Made(name, arguments, f"Error: {str(refusal).removeprefix('Error: ')}", False)
        return Made(name, arguments, result, not is_error({"role": "tool", "content": result}))

    async def _answer(self, reply: str) -> Result:
        """Let the user have its turn. If it has nothing more to say, score the episode."""
        scripted = (self._task.follow_ups or [])[self._replies :]
        heard = await self._user.hear(reply) if self._user else next(iter(scripted), None)
        info = self._user.facts if self._user else {}
        if not self._is_checked(self._task):
            info["outcome"] = info.get("satisfaction")
        elif heard is None:
            mark = await self._mark(reply)
            info |= {"outcome": mark.score, "feedback": mark.text}
        self._replies += 1
        return heard, 0.0, heard is None, False, info | {"state": await self._state()}

    async def _mark(self, reply: str) -> checks.Mark:
        task, box = self._task, self._box
        if self._check:
            made = [call._asdict() for call in self._made]
            check = checks.bound(
                self._check, self._row, self._transcript, reply=reply, calls=made, tools=box.subject
            )
            return checks.Mark.of(await box.caller(check))
        faults = [f"It never said {output!r}." for output in self._unsaid]
        if task.answer and not checks.exact(reply, task.answer)["score"]:
            faults.append(f"The answer is {task.answer!r}.")
        if task.actions is not None:
            played = (self._row, *self._draws)
            faults += await objections(box, played, task.actions, self._made, self._reads)
        return checks.Mark(score=not faults, text=" ".join(faults) or None)

    async def _state(self) -> str:
        """The world, what the agent has learnt of it, and what the score has yet to count.

        A refused or repeated call changes none of these, unless the check can see it.
        """
        done = [call for call in self._made if call.ok]
        writes = [call for call in done if not self._reads(call.name)]
        world = await self._box.state() if self._box.has_state else writes
        talk = self._user.state if self._user else self._replies
        calls_seen = self._made if self._check_sees_calls else sorted(set(map(canonical, done)))
        unpaid = list(map(str, tally(self._expected, self._made).missing))
        return digest(self._row, world, calls_seen, unpaid, self._unsaid, talk)

    @property
    def _check_sees_calls(self) -> bool:
        """The tools themselves may keep count of calls, whatever their `state()` says."""
        check = self._check
        names = ("calls", "tools", "transcript")
        return check is not None and any(hooks.takes(check, name) for name in names)
