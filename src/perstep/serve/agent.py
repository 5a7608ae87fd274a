"""A user's agent, which owns its loop: how it is run, and how it is scored."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from perstep.core.episode import text_of
from perstep.core.errors import InputError, warn_once
from perstep.core.loading import describe, load, name_of
from perstep.core.protocols import Part
from perstep.envs import checks, hooks
from perstep.envs.base import in_task
from perstep.rollout.environment import EnvError, plain
from perstep.serve import interpreter
from perstep.serve.agents import pooled, signature
from perstep.serve.agents.command import Command, anchored
from perstep.serve.agents.threaded import Program
from perstep.serve.bridge import Bridge

PROCESSES = 16  # the default concurrency of agents that each need a process

_FUNCTION = re.compile(r"(?P<file>.+\.py|[\w.-]+):[\w.<>]+")
_load = cache(partial(load, kind="agent"))


def _is_command(run: str | Part) -> bool:
    if not isinstance(run, str):
        return False
    found = _FUNCTION.fullmatch(run)
    return not found or (" " in run and not Path(found["file"]).is_file())


def _placed(run: str) -> str:
    return anchored(run) if _is_command(run) else name_of(run)


@cache
def _takes(run: str | Part, python: str | Path | None) -> signature.Takes:
    written = signature.definition(run) if isinstance(run, str) else None
    if not written:
        if python:
            raise InputError("with env.python, the agent is a command, or a `def` in a file")
        return signature.as_loaded(_function(run))
    if written.decorator_list and not python:  # a decorator may change what it takes
        with suppress(InputError):  # it may load only where the variables are set
            return signature.as_loaded(_function(run))
    return signature.as_written(written.args)


def _function(run: str | Part) -> Part:
    return _load(run) if isinstance(run, str) else run


class AgentEnv(Bridge):
    """Runs a function or a command that calls the policy over HTTP, and scores what it did."""

    def __init__(
        self,
        run: Annotated[str, AfterValidator(_placed)] | Callable[..., Any],
        check: hooks.Hook | None = None,
        python: interpreter.Python | None = None,
    ) -> None:
        super().__init__()
        self._run, self._python = run, python
        self._check = checks.find(check) if check else None
        self._command = Command(str(run), python) if _is_command(run) else None

    @staticmethod
    def defaults_with(run: str | Part, python: str | None = None, **_: Any) -> dict[str, Any]:
        needs_process = _is_command(run) or not _takes(run, python).base_url
        return {"concurrency": PROCESSES} if needs_process else {}

    def preflight(self, tasks: Sequence[Any]) -> None:
        _load.cache_clear()  # a run keeps to the file as it is now
        _takes.cache_clear()
        pooled.require_outermost()
        pooled.dismiss()
        if self._check:
            checks.require(self._check)
        for number, task in enumerate(tasks or [{"seed": 0}], 1):
            with in_task(number) if tasks else nullcontext():
                if self._command:
                    self._command.check(task)
                if self._check:
                    self._bound(task, "", None)
        if self._command or self._python:
            return
        if _takes(self._run, None).base_url:
            _function(self._run)
        elif not isinstance(self._run, str) and "<" in name_of(self._run):
            raise InputError(
                "an agent that takes no base_url runs in processes of its own, so define it at the "
                "top of a file"
            )

    async def play(self, task: Any, base_url: str) -> Any:
        try:
            result, error = await self._result(task, base_url), None
        except EnvError as raised:
            is_scored = self._check and (self.is_over or _asks_for_error(self._check, task))
            if not (is_scored and self.transcript):
                raise
            result, error = None, str(raised)
        if self._check:
            return await self._verdict(task, result, error)
        return _printed_verdict(result) if self._command else result

    async def _result(self, task: Any, base_url: str) -> Any:
        if self._command:
            return await self._command.run(task, base_url)
        takes = _takes(self._run, self._python)
        if takes.base_url and not self._python:
            return await Program(partial(_function(self._run), task, base_url)).run()
        name = name_of(self._run)
        try:
            if takes.base_url:
                return await interpreter.call(self._python, name, task, base_url)
            return await pooled.run(name, self._python, self, takes.argument(task))
        except EnvError as error:
            raise EnvError(f"the agent raised {error}") from error

    async def _verdict(self, task: Any, result: Any, error: str | None) -> dict[str, Any]:
        """Check the agent's result, or if it gave none, the model's last words."""
        _warn_if_shown(task, text_of(self.transcript[:-1]))
        if (result := plain(result)) in (None, ""):
            result = text_of(self.transcript[-1:])
        reply = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        try:
            mark = checks.Mark.of(await hooks.call(self._bound(task, reply, error)))
        except Exception as raised:
            raise EnvError(f"env.check raised {describe(raised)}") from raised
        reference = task.get("answer") if isinstance(task, dict) else None
        return {"outcome": mark.score, "feedback": mark.text or [], "reference": reference}

    def _bound(self, task: Any, reply: str, error: str | None) -> Callable[[], Any]:
        assert self._check
        crash = {"error": error} if _asks_for_error(self._check, task) else {}
        return checks.bound(self._check, task, self.transcript, reply=reply, **crash)


def _asks_for_error(check: Part, task: Any) -> bool:
    """Say whether a check names `error`, and does not mean a column by that."""
    is_a_column = isinstance(task, dict) and "error" in task
    return "error" in inspect.signature(check).parameters and not is_a_column


def _warn_if_shown(task: Any, prompt: str) -> None:
    """An agent that expects a question, and is given the task, puts the answer in its prompt."""
    has_columns = isinstance(task, dict) and len(task.keys() - {"id"}) > 1
    if has_columns and (str(task) in prompt or json.dumps(task) in prompt):
        warn_once(
            "The agent shows the model its whole task, with any answer. To give it one column, "
            "name that in its command, as {question}, or as its function's parameter."
        )


def _printed_verdict(output: str) -> Any:
    """A bare number is no verdict, since it may well be the model's own answer."""
    with suppress(ValueError):
        last = json.loads(output.rpartition("\n")[2])
        if isinstance(last, dict) and last.keys() & {"outcome", "success"}:
            return last
    raise EnvError(
        "the agent gave no score. Name a check of what it prints, as with --set env.check=exact, "
        'or have it print a last line such as {"outcome": 1}'
    )
