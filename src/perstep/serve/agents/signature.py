"""What an agent's function takes, found without importing it where that can be done.

A file that makes its client when it is imported must be imported only where the variables are set.
"""

import ast
import inspect
from pathlib import Path
from typing import Any, NamedTuple

from perstep.core.errors import InputError
from perstep.core.protocols import Part

_FORMS = "the agent must take (task), a column of the task by name, or (task, base_url)"


class Takes(NamedTuple):
    """The name of its first parameter, and whether a second one is for the base URL."""

    first: str
    base_url: bool

    def argument(self, task: Any) -> Any:
        """Return what an agent that takes no base URL is called with."""
        return (
            task.get(self.first, task) if isinstance(task, dict) and self.first != "task" else task
        )


def as_written(name: str) -> Takes | None:
    """Return what `file.py:name` takes, if it is a plain `def` of that file."""
    source, _, attribute = name.rpartition(":")
    if not source.endswith(".py") or not Path(source).is_file():
        return None
    try:
        statements = ast.parse(Path(source).read_bytes(), source).body
    except SyntaxError:  # importing it names the cause
        return None
    for node in reversed(statements):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == attribute:
            given = node.args
            names = [argument.arg for argument in given.posonlyargs + given.args]
            required = len(names) - len(given.defaults)
            return None if node.decorator_list else _takes(names, required, bool(given.vararg))
    return None


def as_loaded(function: Part) -> Takes:
    parameters = inspect.signature(function).parameters.values()
    placed = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in placed)
    has_rest = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return _takes([p.name for p in placed], required, has_rest)


def _takes(names: list[str], required: int, has_rest: bool) -> Takes:
    if required > 2 or not (names or has_rest):
        raise InputError(f"{_FORMS}, but takes ({', '.join(names)})")
    first, second, *_ = *names, "", ""
    return Takes(first, required == 2 or "url" in second.lower() or (has_rest and not second))
