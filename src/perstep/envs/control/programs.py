"""Running a model's program, whose calls to skills are carried out outside its sandbox.

The program stops at the first call that has no answer yet, and is then run again with one more.
So the sandbox needs no way out, and nothing lives on between two runs.
"""

import ast
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from perstep.envs.commands import Command, CommandError
from perstep.envs.sandbox import Run, Sandbox

MOST_CALLS = 40

_RUNNER = """\
import json, os, random, sys, traceback
names, answers, library, code = json.load(sys.stdin)
def stub(name):
    def skill(*args, **kwargs):
        if not answers:
            os.write(int(os.environ["NOTES_FD"]), json.dumps([name, args, kwargs]).encode())
            os._exit(0)
        value, error = answers.pop(0)
        if error:
            raise RuntimeError(f"{name} failed: {error}")
        return value
    return skill
random.seed(0)
scope = {"__name__": "__main__", **{name: stub(name) for name in names}}
try:
    for source in library:
        exec(source, scope)
    exec(compile(code, "program", "exec"), scope)
except Exception as error:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == "program"]
    sys.exit("".join(f"Line {line}: " for line in lines[:1]) + f"{type(error).__name__}: {error}")
"""


def run(
    code: str,
    library: Mapping[str, str],
    skills: Collection[str],
    perform: Callable[[Command], Any],
    is_over: Callable[[], bool],
    sandbox: Sandbox,
) -> Run | None:
    """Return how the program ended, or None if the episode ended first."""
    answers: list[tuple[Any, str | None]] = []
    while not is_over():
        job = json.dumps([list(skills), answers, list(library.values()), code], default=_plain)
        ran = sandbox.run(["python3", "-c", _RUNNER], stdin=job)
        if not (command := _asked(ran.notes, skills)):
            return ran
        if len(answers) == MOST_CALLS:
            return ran._replace(stopped=f"Stopped at the limit of {MOST_CALLS} calls to skills.")
        try:
            answers.append((perform(command), None))
        except CommandError as error:
            answers.append((None, str(error) or "no cause was given"))
    return None


def functions(code: str) -> dict[str, str]:
    """Return the source of each function that a program defines at its top level."""
    try:
        body = ast.parse(code).body
        return {n.name: ast.unparse(n) for n in body if isinstance(n, ast.FunctionDef)}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}


def _asked(notes: str, skills: Collection[str]) -> Command | None:
    """The program can write there too, so nothing about it is taken on trust."""
    try:
        name, args, kwargs = json.loads(notes)
        is_sound = name in skills and isinstance(args, list) and isinstance(kwargs, dict)
    except (TypeError, ValueError, RecursionError):
        return None
    return Command(name, args, kwargs) if is_sound else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
