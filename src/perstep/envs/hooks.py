"""Calling a user's own functions from an environment: checks, tools and simulated users."""

import asyncio
import hashlib
import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError

from perstep.episode import canonical
from perstep.errors import InputError, explain
from perstep.parts import Part, PartName, load
from perstep.threads import Worker

Hook: TypeAlias = PartName | Callable[..., Any]
"""The type of a setting that is a function, or names one."""


def loaded(hook: str | Part, kind: str) -> Part:
    return load(hook, kind) if isinstance(hook, str) else hook


def by_name(function: Part, task: Any, **offered: Any) -> Callable[[], Any]:
    """Give a function what its parameters name: what is offered, `task`, or a column of it."""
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
    return partial(function, **given)


def digest(*values: Any) -> str:
    """Return a short name for a state that is made of these JSON values."""
    return hashlib.sha256(ascii(canonical(values)).encode()).hexdigest()[:16]


def seed_of(*values: Any) -> int:
    return int(digest(*values), 16) % 2**31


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


def _carried(function: Callable[[], Any]) -> Any:
    """No future can pass on these two exceptions."""
    try:
        return function()
    except StopIteration as error:  # from next(...) over a search that found nothing
        raise LookupError("nothing was found") from error
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error


class Mark(BaseModel):
    """What a check made of the work: a score, where 1 is a success, and perhaps why."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    score: float
    text: str | None = None
    answer: Any = None

    @classmethod
    def of(cls, result: Any) -> Self:
        """Read a number or a truth value, a pair with a text, or a dict."""
        keys = result if isinstance(result, Mapping) else {"score": result}
        if isinstance(result, tuple) and len(result) == 2:
            keys = {"score": result[0], "text": result[1]}
        try:
            return cls.model_validate(keys)
        except ValidationError as error:
            raise InputError(
                f"a check must return a score, or a score and a text: {explain(error)}"
            ) from error
