"""Playing a Harbor task in a shell, until the agent says that it is done."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeAlias

from pydantic import Field

from perstep.core.console import printable, progress
from perstep.core.episode import WEIGHT
from perstep.core.errors import InputError, log
from perstep.core.loading import Location
from perstep.envs.base import Result, Start, digest
from perstep.envs.harbor.dockerfile import with_variables
from perstep.envs.harbor.task import Task, UnplayableError, folders_in
from perstep.envs.harbor.verifier import Verdict, verifier_of
from perstep.envs.replies import blocks
from perstep.envs.sandbox import Megabytes, Sandbox, Seconds, clipped
from perstep.envs.sandbox.backends import shows
from perstep.envs.shell import BASH, CALLED, LANGUAGES, Terminal
from perstep.envs.workers import cores

SYSTEM = (
    "You work in bash, with no network, and start in {workdir}. {how} Files and the current "
    "directory last from one command to the next; variables and background jobs do not."
)
_FENCED = "Reply with one command at a time, in a ```bash block, and without one when you are done."
_OUT_OF_TIME = "The task's time is up."
_NO_SOLUTION = (
    "it has no solution to show that it can be passed here. To play such tasks: "
    "--set env.require_solution=false"
)
_MEMORY_MB = 2048  # for a task that names no limit
_NAMES_SHOWN = 3

_Rows: TypeAlias = list[dict[str, str]]


class Harbor:
    """The outcome is the reward of the task's own verifier, which the policy never sees."""

    defaults: ClassVar[dict[str, Any]] = {"max_steps": 30, "step_timeout": 3600}
    side_effects = True  # a fork has its own files, but no command can be vouched for

    def __init__(
        self,
        data: Location | None = None,
        eval_data: Location | None = None,
        tool: bool = False,
        reward: str = "reward",
        partial_credit: Annotated[float, Field(ge=0)] = 0.0,
        require_solution: bool = True,
        time_limit: Seconds = 60.0,
        disk_mb: Megabytes = 256,
    ) -> None:
        self.data, self.eval_data, self.require_solution = data, eval_data, require_solution
        self.tool, self.reward, self.partial_credit = tool, reward, partial_credit
        self.sandbox = Sandbox("bubblewrap", time_limit, _MEMORY_MB, disk_mb, as_machine=True)

    def task_splits(self, at_most: int | None = None) -> tuple[_Rows, _Rows]:
        """Return the tasks that can be scored here, and warn of each cause for skipping others."""
        if self.data is None:
            raise InputError("harbor needs a task, or a folder of them: --set env.data=FOLDER")
        self.sandbox.check()
        verifier_of.cache_clear()  # a run keeps to the folders as they are now
        rows = self._rows(self.data, at_most)
        return rows, self._rows(self.eval_data) if self.eval_data and not at_most else []

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        folder = options["task"]["folder"]
        self.verifier = verifier_of(Path(folder), self.sandbox, self.reward)
        task, image = self.verifier.task, self.verifier.image
        self.terminal = Terminal(image.files, image.workdir, digest(options["task"]["id"]))
        self.seconds_left = task.agent.timeout_sec or float("inf")
        self._verdict: Verdict | None = None
        self.score = self._verified().score if self.partial_credit else 0.0
        system = SYSTEM.format(workdir=image.workdir, how=CALLED if self.tool else _FENCED)
        if skills := task.environment.skills_dir:
            system += f" Each folder in {skills} has a SKILL.md that may help."
        info = {
            "system": system,
            "tools": [BASH.schema] if self.tool else None,
            "reference": task.solve_script,
            "state": self.terminal.state,
        }
        return task.instruction, info

    def step(self, action: str) -> Result:
        fenced = [block.text.strip() for block in blocks(action, LANGUAGES)[:1]]
        commands: Sequence[str | None] = BASH.texts(action) if self.tool else fenced
        seen = [BASH.usage if command is None else self._run(command) for command in commands]
        info: dict[str, Any] = {"command": "\n".join(filter(None, commands))}
        info |= {"state": self.terminal.state, "valid": None not in commands}
        before = self.score
        if self.partial_credit:
            info["turn_score"] = self.score = self._verified().score
        is_done, is_late = not commands, self.seconds_left <= 0
        if is_done or is_late:
            info |= self.wrap_up()
        return seen, self.partial_credit * (self.score - before), is_done, is_late, info

    def wrap_up(self) -> dict[str, Any]:
        rewards, score, output = self._verified()
        feedback: list[dict[str, Any]] = []
        if output.strip():
            feedback.append({"source": "verifier", "text": clipped(output.strip())})
        if len(rewards) > 1:
            feedback += [
                {"source": name, "score": value, "meta": {WEIGHT: float(name == self.reward)}}
                for name, value in rewards.items()
            ]
        return {"outcome": score, "success": score >= 1, "remarks": [{"feedback": feedback}]}

    def fork(self) -> Self:
        """The files are a value that no command changes in place, so a copy shares them."""
        return copy(self)

    def _run(self, command: str) -> str:
        if self.seconds_left <= 0:
            return _OUT_OF_TIME
        image = self.verifier.image
        sandbox = replace(image.sandbox, seconds=min(self.sandbox.seconds, self.seconds_left))
        bash = with_variables(image.variables, "/bin/bash")
        self.terminal, run, shown = self.terminal.run(command, sandbox, bash)
        self.seconds_left -= run.seconds
        self._verdict = None
        return shown

    def _verified(self) -> Verdict:
        if self._verdict is None:
            self._verdict = self.verifier.score(self.terminal.folder or "")
        return self._verdict

    def _rows(self, data: str | Path, at_most: int | None = None) -> _Rows:
        root = Path(data).resolve()
        if not (folders := folders_in(root) if root.is_dir() else []):
            raise InputError(f"{data} is not a folder with a task.toml in it, or under it")
        top = root.parent if folders == [root] else root
        tried = self._tried(folders, at_most or len(folders))
        obstacles = {folder.relative_to(top).as_posix(): cause for folder, cause in tried.items()}
        rows = [{"id": n, "folder": str(top / n)} for n, cause in obstacles.items() if not cause]
        if not rows:
            raise InputError(f"no task of {data} can be played here:\n{_by_cause(obstacles)}")
        if skipped := len(tried) - len(rows):
            log.warning("skipping %d of %d tasks:\n%s", skipped, len(tried), _by_cause(obstacles))
        if unsolved := sum(Task.read(Path(row["folder"])).solve_script is None for row in rows):
            doubt = "so a low score may be the sandbox's doing"
            log.warning("%d of %d tasks have no solution, %s", unsolved, len(rows), doubt)
        return rows

    def _tried(self, folders: list[Path], wanted: int) -> dict[Path, str | None]:
        """Try tasks in order until `wanted` can be played, and return each one's obstacle."""
        tried: dict[Path, str | None] = {}
        with ThreadPool(cores()) as pool, progress("trying tasks", len(folders)) as advance:
            while some := folders[len(tried) : len(tried) + wanted]:
                for folder, obstacle in zip(some, pool.imap(self._obstacle, some), strict=True):
                    tried[folder] = obstacle
                    wanted -= obstacle is None
                    advance()
        return tried

    def _obstacle(self, folder: Path) -> str | None:
        """Return why a task cannot be played, if it cannot."""
        if shows(folder):
            return "the policy could read its tests there. Copy it out of the system's folders."
        try:
            if Task.read(folder).solve_script is None and self.require_solution:
                return _NO_SOLUTION
            verifier_of(folder, self.sandbox, self.reward).try_out()
        except (UnplayableError, OSError) as error:
            return str(error)
        return None


def _by_cause(obstacles: Mapping[str, str | None]) -> str:
    tasks: dict[str, list[str]] = {}
    for name, cause in obstacles.items():
        if cause:
            tasks.setdefault(cause, []).append(name)
    lines = []
    for cause, names in sorted(tasks.items(), key=lambda item: -len(item[1])):
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        lines.append(f"  {', '.join(names[:_NAMES_SHOWN])}{more}: {cause}")
    return printable("\n".join(lines))
