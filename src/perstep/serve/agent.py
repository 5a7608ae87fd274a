"""A user's agent, which owns its loop."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from perstep.core.errors import InputError
from perstep.core.loading import PartName, load
from perstep.core.protocols import Part
from perstep.serve.bridge import Bridge
from perstep.serve.program import Program

_load = cache(partial(load, kind="agent"))


class AgentEnv(Bridge):
    """Runs `run(task, base_url)`, which calls the policy over HTTP and returns a score."""

    def __init__(self, run: PartName | Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def preflight(self, tasks: Sequence[Any]) -> None:
        _load.cache_clear()  # a run keeps to the file as it is now
        try:
            inspect.signature(self._function()).bind("task", "base_url")
        except TypeError as error:
            raise InputError(f"the agent must take (task, base_url): {error}") from error

    async def play(self, task: Any, base_url: str) -> Any:
        return await Program(partial(self._function(), task, base_url)).run()

    def _function(self) -> Part:
        return _load(self._run) if isinstance(self._run, str) else self._run
