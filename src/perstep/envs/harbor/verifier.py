"""Scoring an attempt with a task's own tests, and trying whether they can score it here."""

import json
import math
import posixpath
import re
import shlex
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from perstep.envs.harbor.image import (
    LACKING,
    STAND_INS,
    UNPACK,
    Image,
    archive,
    last_line,
    require_nothing_lacking,
    stand_in_archive,
)
from perstep.envs.harbor.task import Task, UnplayableError, variables_of
from perstep.envs.sandbox import Sandbox

# The verifier finds these as the build left them. pytest looks for its settings above /tests.
_RESTORED = (
    *("/tests", "/conftest.py", "/pyproject.toml", "/setup.cfg", "/tox.ini"),
    *("/pytest.ini", "/.pytest.ini", "/pytest.toml", "/.pytest.toml"),
)
_REPORTED = ("/logs/verifier/reward.txt", "/logs/verifier/reward.json", LACKING)
_COULD_NOT_RUN = re.compile(
    r": (command )?not found$|No module named|Cannot find module|cannot open shared object"
    r"|Could not resolve(?! host: astral\.sh)"  # uv has a stand-in, so its installer may fail
    r"|in name resolution|Network is unreachable|Connection refused"
    r"|Read-only file system|No matching distribution"
)
_SOLUTION_SECONDS = 600.0


class Verdict(NamedTuple):
    """A verifier's rewards by name, the one that is the score, and what it printed."""

    rewards: dict[str, float]
    score: float
    output: str


@dataclass(frozen=True)
class Verifier:
    """A task that is built and ready to score. It never changes the files that it is given."""

    task: Task
    image: Image
    """Where the agent starts."""
    separate: Image | None
    """Where the tests run, if not among the agent's files."""
    tests: str
    reward: str

    @classmethod
    def build(cls, task: Task, sandbox: Sandbox, reward: str) -> Self:
        folder, config = task.folder, task.verifier.environment or task.environment
        image = Image.build(folder, "environment", task.environment, sandbox)
        if not task.verifier.is_separate:
            tests = image.export(_RESTORED) + archive(folder, "tests", "/tests", sandbox)
            return cls(task, image, None, tests, reward)
        if (folder / "tests/Dockerfile").is_file():
            return cls(task, image, Image.build(folder, "tests", config, sandbox), "", reward)
        if task.verifier.environment and config.docker_image:
            raise UnplayableError(f"its tests are in the image {config.docker_image}")
        separate = Image.build(folder, "environment", config, sandbox)
        return cls(task, image, separate, archive(folder, "tests", "/tests", sandbox), reward)

    def try_out(self) -> None:
        """Raise `UnplayableError` unless its solution scores 1 here, and doing nothing does not."""
        if self.task.solve_script is None:
            for image in filter(None, (self.image, self.separate)):
                if not image.has_plain_base:
                    raise UnplayableError(f"it has no solution, and may need {image.base}")
        else:
            self._try_solution()
        if (empty := self.score(self.image.files).score) >= 1:
            raise UnplayableError(f"doing nothing scores {empty:g}")

    def score(self, files: str) -> Verdict:
        """Score an attempt, or raise `UnplayableError` if the fault may be the sandbox's.

        Tests that passed the task's solution are known to work, so an attempt that keeps them
        from giving a reward gets 0, as in Harbor's mean.
        """
        if self.task.solve_script is not None:
            try:
                return self._verify(files, is_trusted=True)
            except UnplayableError as error:
                return Verdict({}, 0.0, f"The attempt scores 0, since {error}")
        verdict = self._verify(files)
        if verdict.score < 1 and (fault := _fault_in(verdict.output)):
            raise UnplayableError(f"its verifier may be unable to run: {fault}")
        return verdict

    def _try_solution(self) -> None:
        task, image = self.task, self.image
        run = image.run(
            f"{UNPACK}; {image.start('/solution/solve.sh', variables_of(task.solution.env))}",
            archive(task.folder, "solution", "/solution", image.sandbox),
            task.agent.timeout_sec or _SOLUTION_SECONDS,
            keep=True,
        )
        if run.stopped or run.folder is None:
            raise UnplayableError(f"its solution did not finish. {run.stopped}")
        verdict = self._verify(run.folder)
        if verdict.score < 1:
            output = run.stdout if run.code else verdict.output
            cause = _fault_in(f"{run.stdout}\n{verdict.output}") or last_line(output)
            raise UnplayableError(f"its solution scores {verdict.score:g} here: {cause}")

    def _verify(self, files: str, is_trusted: bool = False) -> Verdict:
        image = attempt = replace(self.image, files=files)
        replaced, artifacts = list(_RESTORED), ""
        if self.separate:
            image = self.separate
            wanted = [posixpath.join(attempt.workdir, one.source) for one in self.task.artifacts]
            excluded = [pattern for one in self.task.artifacts for pattern in one.exclude]
            artifacts = attempt.export(["/logs/artifacts", *wanted], excluded)
            replaced = []
        cleared = shlex.join([*replaced, STAND_INS, "/logs/verifier"])
        variables = variables_of(self.task.verifier.env) | {"LACKING_LOG": LACKING}
        script = (
            f"chmod -Rf u+rwx {cleared}; rm -rf {cleared} && {UNPACK} || exit;"
            f"mkdir -p /logs/verifier /tmp; {image.start('/tests/test.sh', variables)};"
            f"for one in {shlex.join(_REPORTED)}; do cat $one; printf '\\0'; done >&$NOTES_FD"
        )
        archives = artifacts + stand_in_archive() + self.tests
        run = image.run(script, archives, self.task.verifier.timeout_sec)
        if run.stopped:
            raise UnplayableError(f"its verifier did not finish. {run.stopped}")
        text, table, lacking, _ = ["", "", "", *run.notes.split("\0")][-4:]
        if not is_trusted:
            require_nothing_lacking(lacking)
        if not text and not table:
            cause = _fault_in(run.stdout) or last_line(run.stdout or run.stderr)
            raise UnplayableError(f"its verifier wrote no reward: {cause}")
        if text and table and not self._names_json():
            table = ""  # it would outrank the tests' own file, and the attempt's code wrote it
        rewards = rewards_in(text, table)
        if self.reward not in rewards and len(rewards) != 1:
            names = ", ".join(rewards)
            raise UnplayableError(f"its rewards are {names}: choose one with --set env.reward=NAME")
        return Verdict(rewards, rewards.get(self.reward, max(rewards.values())), run.stdout)

    def _names_json(self) -> bool:
        files = (path for path in (self.task.folder / "tests").rglob("*") if path.is_file())
        return any(re.search(rb"reward\.json|rewardkit", path.read_bytes()) for path in files)


@lru_cache(maxsize=32)
def verifier_of(folder: Path, sandbox: Sandbox, reward: str) -> Verifier:
    """Build a task once for all the episodes that are playing it."""
    return Verifier.build(Task.read(folder), sandbox, reward)


def rewards_in(text: str, table: str) -> dict[str, float]:
    """Read reward.json, or else reward.txt."""
    try:
        rewards = json.loads(table) if table else {"reward": float(text)}
        if rewards and all(math.isfinite(value) for value in rewards.values()):
            return {name: float(value) for name, value in rewards.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    raise UnplayableError(f"its verifier wrote {(table or text).strip()!r:.60}, which is no reward")


def _fault_in(output: str) -> str | None:
    """Return the first line that tells of something that an image or a network would give."""
    lines = filter(_COULD_NOT_RUN.search, output.splitlines())
    return next((line.strip()[:200] for line in lines), None)
