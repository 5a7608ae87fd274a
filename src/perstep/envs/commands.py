"""Commands that a policy writes as calls, such as `click(40, 80)`. Their arguments are literals."""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from perstep.core.arguments import choose, settings_of
from perstep.core.errors import InputError
from perstep.envs.replies import said

_ARGUMENTS = r"""\((?:[^()"']|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\([^()]*+\)){0,4000}+\)"""


class CommandError(Exception):
    """A command could not be carried out. The policy is told why, and may go on."""


class Command(NamedTuple):
    name: str
    args: list[Any]
    kwargs: dict[str, Any]

    def checked(self, function: Callable[..., Any], skip: int = 0) -> dict[str, Any]:
        """Return the arguments by name, as the function's annotations have them."""
        offered = settings_of(function, skip)
        if len(self.args) > len(offered):
            raise CommandError(f"use it as {signature(self.name, function, skip)}")
        try:
            return choose(offered, dict(zip(offered, self.args, strict=False)) | self.kwargs)
        except InputError as error:
            cause = str(error).replace("setting", "argument").rstrip(".")
            raise CommandError(f"{cause}; use {signature(self.name, function, skip)}") from error


def last_command(reply: str, names: Collection[str]) -> Command | None:
    """Return the last call of one of these names, after any thinking."""
    found = re.findall(rf"\b({'|'.join(map(re.escape, names))})({_ARGUMENTS})", said(reply).text)
    if not found:
        return None
    name, arguments = found[-1]
    try:
        call: Any = ast.parse(f"f{arguments}", mode="eval").body
        kwargs = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
        return Command(name, list(map(ast.literal_eval, call.args)), kwargs)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise CommandError(f"the arguments of {name} must be numbers or quoted text") from error


def signature(name: str, function: Callable[..., Any], skip: int = 0) -> str:
    return f"{name}({', '.join(settings_of(function, skip))})"


def menu(functions: Mapping[str, Callable[..., Any]], skip: int = 0) -> str:
    """Return a line for each command: how it is called, and its docstring's first line."""
    told = {name: (inspect.getdoc(f) or "").partition("\n")[0] for name, f in functions.items()}
    lines = (f"{signature(name, f, skip)}: {told[name]}" for name, f in functions.items())
    return "\n".join(line.removesuffix(": ") for line in lines)
