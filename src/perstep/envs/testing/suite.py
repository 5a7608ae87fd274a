"""Running a solution's tests in the sandbox, and reading the verdicts."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from perstep.envs.sandbox import Run, Sandbox, SandboxError, clipped
from perstep.envs.testing.remote import SOLUTION

_HARNESS = {
    f"harness/{name}": Path(__file__).with_name(name).read_text(encoding="utf-8")
    for name in ("__init__.py", "remote.py", "tester.py")
}


class Case(BaseModel):
    """What a program reads, and what it must print."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    input: str
    output: str

    def __str__(self) -> str:
        return f"Input:\n{self.input.rstrip()}\nOutput:\n{self.output.rstrip()}"


class Verdict(NamedTuple):
    """Why a test failed, or None if it passed, and the run that decided it."""

    failure: str | None
    run: Run


@dataclass(frozen=True)
class Suite:
    """What a task's tests run in.

    Attributes:
        given: Code from the task. The solution and the tests each get their own copy of it.
        setup: Code that runs before the tests, and may use the solution.
        own: Names that the solution must define, even if `given` or Python does.
    """

    sandbox: Sandbox
    given: str = ""
    setup: str = ""
    own: Sequence[str] = ()

    def verdicts(
        self, solution: str, tests: Sequence[str | Case], trace: bool = False
    ) -> list[Verdict]:
        """Run the tests. Those in Python share one run, and each case has its own."""
        files, flags = _HARNESS | {SOLUTION: solution}, ["trace"] if trace else []
        snippets = self._snippets([test for test in tests if isinstance(test, str)], files, flags)
        cases = self._cases([test for test in tests if isinstance(test, Case)], files, flags)
        return [next(snippets if isinstance(test, str) else cases) for test in tests]

    def coverage(self, solution: str, tests: Sequence[str | Case]) -> dict[int, bool] | None:
        """Return whether the tests run each line that holds code, or None if that is unknown.

        Tracing is slow, so it has runs of its own, which decide no verdict.
        """
        runs = {verdict.run for verdict in self.verdicts(solution, tests, trace=True)}
        notes = re.findall(r"^(line|ran) (\d{1,9})$", "".join(r.notes for r in runs), re.MULTILINE)
        if not notes or any(run.stopped for run in runs):
            return None
        ran = {number for kind, number in notes if kind == "ran"}
        return {int(number): number in ran for _, number in notes}

    def _snippets(
        self, tests: list[str], files: dict[str, str], flags: list[str]
    ) -> Iterator[Verdict]:
        job = {"given": self.given, "setup": self.setup, "own": self.own, "tests": tests}
        run = self.sandbox.run(_tester("tests", flags), stdin=json.dumps(job), files=files)
        told = [json.loads(line) for line in run.stdout.split("\n")[:-1]]
        if told[:1] != ["ready"]:
            raise SandboxError(f"the tests did not start: {run.shown}")
        if faults := [item["fault"] for item in told if isinstance(item, dict)]:
            raise SandboxError(f"the tests need a package that the sandbox lacks: {faults[0]}")
        unfinished = [run.stopped or "The program crashed."] * len(tests)
        yield from (Verdict(failure and clipped(failure), run) for failure in told[1:] + unfinished)

    def _cases(
        self, cases: list[Case], files: dict[str, str], flags: list[str]
    ) -> Iterator[Verdict]:
        for case in cases:
            run = self.sandbox.run(_tester("program", flags), stdin=case.input, files=files)
            if not run.notes.startswith("ready"):
                raise SandboxError(f"the program did not start: {run.shown}")
            passed = run.ok and _lines(run.stdout) == _lines(case.output)
            yield Verdict(None if passed else f"Your program gave:\n{run.shown}", run)
            while run.stopped:  # an endless loop should cost one time limit, not one a case
                yield Verdict("Not run, since an earlier test was stopped.", run)


def _tester(mode: str, flags: list[str]) -> list[str]:
    return ["python3", "-m", "harness.tester", mode, *flags]


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]
