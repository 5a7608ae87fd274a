"""Environments of the `verifiers` package, which play and score their own episodes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import PositiveInt

from perstep.core.errors import InputError
from perstep.formats.records import Object
from perstep.serve.bridge import Bridge
from perstep.serve.interpreter import Python, call, call_now
from perstep.serve.notes import Note

_V1 = Path(__file__).with_name("verifiers_runner.py")
_V0 = Path(__file__).with_name("verifiers_v0_runner.py")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Verifiers(Bridge):
    """An installed `verifiers` environment, with its own loop, tools and scoring."""

    defaults: ClassVar[dict[str, Any]] = {"step_timeout": 600.0}  # a harness installs itself

    def __init__(
        self,
        id: str,
        args: dict[str, Any] | None = None,
        python: Python | None = None,
        split: Literal["train", "eval"] = "train",
        eval_taskset: dict[str, Any] | None = None,
        limit: PositiveInt | None = None,
        allow_hosted: bool = False,
    ) -> None:
        super().__init__()
        self._id, self._args, self._python = id, args or {}, python
        self._split, self._eval_taskset, self._limit = split, eval_taskset, limit
        self._allow_hosted = allow_hosted

    def load_tasks(self) -> tuple[list[Object], list[Object]]:
        train, held_out = self._ask("tasks", self._eval_taskset, self._limit)
        if not (train or held_out):
            raise InputError(f"{self._id} has no tasks")
        if self._split == "eval" and not held_out:
            raise InputError(
                f"{self._id} has no evaluation set. Leave env.split out, or for a taskset give "
                "env.eval_taskset."
            )
        if self._split == "eval":
            return held_out, []
        held = {json.dumps(row, sort_keys=True) for row in held_out}
        apart = [row for row in train if json.dumps(row, sort_keys=True) not in held]
        return (apart, held_out) if apart else (train or held_out, [])

    def preflight(self, tasks: Sequence[Any]) -> None:
        named = json.dumps(self._args)
        for service in self._ask("services", tasks[0]):
            is_chosen = self._allow_hosted or service.rstrip("/") in named
            if not is_chosen and urlsplit(service).hostname not in _LOOPBACK:
                raise InputError(
                    f"{self._id} would use {service}, which may be billed. Name a server of your "
                    "own in env.args, or set env.allow_hosted=true."
                )

    async def play(self, task: Any, base_url: str) -> Object:
        self._base_url = base_url
        self._runner = _V0 if await call(self._python, f"{_V0}:is_v0", self._id) else _V1
        played = await call(
            self._python, f"{self._runner}:play", self._id, self._args, task, base_url
        )
        for completion, score in played["steps"].items():
            self.note(Note(completion=completion, source="step_reward", score=score))
        answer = task.get("answer")
        return {
            "outcome": played["reward"],
            "feedback": [{"source": name, "score": x} for name, x in played["parts"].items()],
            "reference": None if answer in (None, "") else {"answer": answer},
        }

    async def wrap_up(self) -> Object:
        """Have a trace stop as at a limit of its own, so that it is scored as far as it got."""
        if self._runner == _V1:
            await call(self._python, f"{_V1}:stop", self._base_url)
        return await super().wrap_up()

    def _ask(self, function: str, *arguments: Any) -> Any:
        runner = _V0 if call_now(self._python, f"{_V0}:is_v0", self._id) else _V1
        return call_now(self._python, f"{runner}:{function}", self._id, self._args, *arguments)
