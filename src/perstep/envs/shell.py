"""Doing a task in a shell, one command at a time, until its checks pass."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from perstep.core.errors import InputError, log
from perstep.envs.base import Result, Start, TaskRow, as_list, digest, in_task
from perstep.envs.replies import TextTool, blocks, said, words
from perstep.envs.sandbox import Kind, Megabytes, Run, Sandbox, Seconds
from perstep.formats.values import nested

BASH = TextTool("bash", "command", "Run a bash command and return what it prints.")
LANGUAGES = ("bash", "sh", "shell", "")
SYSTEM = (
    "You work in bash, with no network. {how} Files in the work folder and the current directory "
    "last from one command to the next; variables and background jobs do not."
)
_FENCED = "Reply with one command at a time, in a ```bash block."
CALLED = "Run commands with the bash tool, and reply without it when you are done."
_UNDONE = " Its changes to files were undone."
# Standard input holds the directory, on a line of its own, and then the command.
_SESSION = (
    "exec {_notes}>&$NOTES_FD; _work=$PWD; IFS= read -r _here; _command=$(cat);"
    """trap 'printf %s "${PWD/#"${_work%/}"/.}" >&$_notes' EXIT;"""
    'cd -- "$_here" 2>/dev/null; exec 2>&1; eval "$_command"'
)


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise ValueError(f"{name!r} is not a path inside the work folder")
    return name


def _present(files: Any) -> Any:
    """A table gives every row the file names of all rows, with null for those it lacks."""
    if isinstance(files := nested(files), dict):
        return {name: text for name, text in files.items() if text is not None}
    return {} if files is None else files


class ShellTask(TaskRow):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "query", "instruction", "question"))
    check: Annotated[
        list[Annotated[str, Field(pattern=r"\S", max_length=30_000)]],
        BeforeValidator(as_list),
        Field(min_length=1),
    ]
    files: Annotated[
        dict[Annotated[str, AfterValidator(_inside)], str], BeforeValidator(_present)
    ] = Field(default_factory=dict)
    setup: str | None = None
    solution: str | None = Field(None, validation_alias=AliasChoices("solution", "gold"))


@dataclass(frozen=True)
class Terminal:
    """What lasts from one command to the next. No command changes it in place."""

    folder: str | None
    directory: str
    state: str

    def run(
        self, command: str, sandbox: Sandbox, bash: Sequence[str] = ("bash",)
    ) -> tuple[Self, Run, str]:
        """Return the terminal after the command, how that went, and what the model is told."""
        script = f"{self.directory}\n{command}"
        run = sandbox.run([*bash, "-c", _SESSION], stdin=script, folder=self.folder, keep=True)
        state = digest(self.state, command, run.shown)  # any command may change any file
        if run.folder is None:
            return replace(self, state=state), run, run.shown + _UNDONE
        directory = _directory(run) or self.directory
        return replace(self, folder=run.folder, directory=directory, state=state), run, run.shown


class Shell:
    """The outcome is 1 once every check passes. Checks run on a copy, and are never shown."""

    defaults: ClassVar[dict[str, Any]] = {"max_steps": 10, "step_timeout": 3600}
    side_effects = True  # a fork has its own folder, but no command can be vouched for

    def __init__(
        self,
        tool: bool = False,
        partial_credit: Annotated[float, Field(ge=0)] = 0.5,
        sandbox: Kind = "auto",
        time_limit: Seconds = 10.0,
        memory_mb: Megabytes = 1024,
        disk_mb: Megabytes = 64,
    ) -> None:
        self.tool, self.partial_credit = tool, partial_credit
        self.sandbox = Sandbox(sandbox, time_limit, memory_mb, disk_mb)

    def preflight(self, tasks: Sequence[Any]) -> None:
        ShellTask.all(tasks)
        self.sandbox.check()
        with in_task(1):
            self.reset(seed=0, options={"task": tasks[0]})
        if self.task.solution:
            self._run(self.task.solution)
            if self._checked() < 1:
                log.warning("env.data, task 1: its own solution does not pass its checks.")

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self.task = task = ShellTask.of(options["task"])
        setup = self.sandbox.run(
            ["bash", "-ec", 'eval "$(cat)"'], stdin=task.setup or "", files=task.files, keep=True
        )
        if not setup.ok:
            raise InputError(f"the task's setup failed: {setup.shown}")
        self.terminal = Terminal(setup.folder, ".", digest(task.prompt, task.files, task.setup))
        self.output = ""
        self.passed = self._checked()
        if self.passed == 1:
            raise InputError("the task's checks pass before anything is done")
        info = {
            "system": SYSTEM.format(how=CALLED if self.tool else _FENCED),
            "tools": [BASH.schema] if self.tool else None,
            "reference": task.solution,
            "outcome": 0.0,
            "state": self.terminal.state,
        }
        return task.prompt, info

    def step(self, action: str) -> Result:
        commands = BASH.texts(action) if self.tool else [command_in(action)]
        seen = [BASH.usage if command is None else self._run(command) for command in commands]
        if not commands:
            self.output = words(action) or self.output
        before, self.passed = self.passed, self._checked()
        solved = self.passed == 1
        command = "\n".join(filter(None, commands))
        info = {"outcome": float(solved), "turn_score": self.passed, "command": command}
        info["state"] = self.terminal.state
        reward = self.partial_credit * (self.passed - before)
        return seen, reward, solved or not commands, False, info | {"valid": None not in commands}

    def fork(self) -> Self:
        """The work folder is a value that no command changes in place, so a copy shares it."""
        return copy(self)

    def _run(self, command: str) -> str:
        self.terminal, run, shown = self.terminal.run(command, self.sandbox)
        self.output = run.stdout
        return shown

    def _checked(self) -> float:
        """Return the share of the checks that pass. Each reads the last output on its input."""
        runs = [
            self.sandbox.run(["bash", "-c", check], stdin=self.output, folder=self.terminal.folder)
            for check in self.task.check
        ]
        return sum(run.ok for run in runs) / len(runs)


def command_in(reply: str) -> str:
    """Return the first fenced block of a reply, or else all of it."""
    found = blocks(reply, LANGUAGES) or [said(reply)]
    command = found[0].text.strip()
    is_quoted = command.count("`") == 2 and command[0] == command[-1] == "`"
    return command[1:-1] if is_quoted else command


def _directory(run: Run) -> str:
    return "" if "\n" in run.notes else run.notes
