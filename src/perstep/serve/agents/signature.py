"""What an agent's function takes, found without importing it where that can be done.

A file that makes its client when it is imported must be imported only where the variables are set.
"""

import ast
import inspect
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from perstep.core.errors import InputError
from perstep.core.protocols import Part

_FORMS = "the agent must take (task), a column of the task by name, or (task, base_url)"
_FOR_A_URL = re.compile(r"url|endpoint|api_base|^base$", re.IGNORECASE)


class Takes(NamedTuple):
    """The name of its first parameter, and whether a second one is for the base URL."""

    first: str
    base_url: bool

    def argument(self, task: Any) -> Any:
        """Return what an agent that takes no base URL is called with."""
        return task.get(self.first, task) if isinstance(task, dict) else task


def definition(name: str) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """Return the `def` of `file.py:name` or `module:name`, if that file has one."""
    source, _, attribute = name.rpartition(":")
    with suppress(Exception):  # importing it names the cause
        spec = None if source.endswith(".py") else find_spec(source)
        file = Path(str(spec.origin) if spec else source)
        for node in reversed(ast.parse(file.read_bytes()).body):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == attribute:
                return node
    return None


def as_written(given: ast.arguments) -> Takes:
    names = [argument.arg for argument in given.posonlyargs + given.args]
    return _takes(names, len(names) - len(given.defaults), bool(given.vararg))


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
    is_named_so = bool(_FOR_A_URL.search(second))
    return Takes(first, required == 2 or is_named_so or (has_rest and not second))
