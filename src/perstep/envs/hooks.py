"""Calling a user's own functions from an environment: checks, tools and simulated users."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

from perstep.core.errors import InputError
from perstep.core.loading import PartName, load
from perstep.core.protocols import Part
from perstep.core.threads import Worker, on_main

Hook: TypeAlias = PartName | Callable[..., Any]
"""The type of a setting that is a function, or names one."""


def loaded(hook: str | Part, kind: str, builtin: Mapping[str, str] | None = None) -> Part:
    return load(hook, kind, builtin) if isinstance(hook, str) else hook


def by_name(function: Part, task: Any, **offered: Any) -> Callable[[], Any]:
    """Give a function what its parameters name: what is offered, `task`, or a column of it.

    A function with `**kwargs` gets all of these. A class does not, since a constructor usually
    hands its `**kwargs` on to a base class, which would refuse them.
    """
    row = {"task": task} | (task if isinstance(task, dict) else {})
    given = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in offered or name in row:
            given[name] = offered[name] if name in offered else deepcopy(row[name])
        elif parameter.default is parameter.empty:
            raise InputError(
                f"{getattr(function, '__name__', function)} takes {name!r}, but its parameters "
                f"must be named among: {', '.join(map(str, offered | row))}"
            )
    if takes_everything(function):
        rest = {name: value for name, value in row.items() if name not in given}
        given = deepcopy(rest) | offered | given
    return partial(function, **given)


def takes(function: Part, name: str) -> bool:
    """Say whether `by_name` gives the function what is offered under this name."""
    return name in inspect.signature(function).parameters or takes_everything(function)


def takes_everything(function: Part) -> bool:
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    return inspect.Parameter.VAR_KEYWORD in kinds and not inspect.isclass(function)


class Caller:
    """Makes calls, plain or async. Plain ones share one thread, so they never block the loop."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    async def __call__(self, function: Callable[[], Any]) -> Any:
        worker = self._worker = self._worker or Worker()
        try:
            result = await worker.call(partial(_carried, function))
        except asyncio.CancelledError:
            worker.abandon()
            self._worker = None
            raise
        return await result if inspect.isawaitable(result) else result

    async def finish(self, last: Callable[[], Any] | None = None) -> None:
        """Make a last call, such as to `close`, and let the thread go."""
        try:
            if last:
                await self(last)
        finally:
            if self._worker:
                self._worker.close()
                self._worker = None


async def call(function: Callable[[], Any]) -> Any:
    """Make one call, on a thread of its own if it is a plain one."""
    caller = Caller()
    try:
        return await caller(function)
    finally:
        await caller.finish()


async def call_on_main(function: Callable[[], Any]) -> Any:
    """Make one call, on the main thread if it is a plain one. Nothing can interrupt it there."""
    result = await on_main(partial(_carried, function))
    return await result if inspect.isawaitable(result) else result


def _carried(function: Callable[[], Any]) -> Any:
    """Call it, and turn the two exceptions that no future can carry into ones that it can."""
    try:
        return function()
    except StopIteration as error:  # from next(...) over a search that found nothing
        raise LookupError("nothing was found") from error
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error
