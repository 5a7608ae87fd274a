"""Environments of the `verifiers` package, which play and score their own episodes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import PositiveInt

from perstep.core.episode import WEIGHT
from perstep.core.errors import InputError, unknown
from perstep.core.protocols import Group
from perstep.formats.records import Object
from perstep.rollout.environment import EnvError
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
        success: str | None = None,
        allow_hosted: bool = False,
    ) -> None:
        super().__init__()
        self._id, self._args, self._python = id, args or {}, python
        self._split, self._eval_taskset, self._limit = split, eval_taskset, limit
        self._success, self._allow_hosted = success, allow_hosted

    def task_splits(self) -> tuple[list[Object], list[Object]]:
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
        named = json.dumps(self._args).replace('/"', '"')
        for service in self._ask("services", tasks[0]):
            is_chosen = self._allow_hosted or json.dumps(service.rstrip("/")) in named
            if not is_chosen and urlsplit(service).hostname not in _LOOPBACK:
                raise InputError(
                    f"{self._id} would use {service}, which may be billed. Name what it should "
                    "use in env.args, or set env.allow_hosted=true."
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
        verdict = {"reference": None if answer in (None, "") else {"answer": answer}}
        if played["scores"] is None:  # only such an environment makes episodes wait for a group
            self.score_group = self._score_group
            return verdict
        return verdict | self._verdict(**played["scores"])

    async def wrap_up(self) -> Object:
        """Have a trace stop as at a limit of its own, so that it is scored as far as it got."""
        if self._runner == _V1:
            await call(self._python, f"{_V1}:stop", self._base_url)
        return await super().wrap_up()

    async def _score_group(self, group: Group) -> list[Object]:
        if group.earlier:
            raise EnvError(f"{self._id} scores a group once, so it cannot be branched or searched")
        urls = [ended.env._base_url for ended in group.ended]
        scored = await call(self._python, f"{_V0}:score_group", self._id, self._args, urls)
        verdicts = [self._verdict(**scores) for scores in scored]
        return [{"remarks": [{"feedback": one.pop("feedback")}]} | one for one in verdicts]

    def _verdict(self, reward: float, parts: dict[str, tuple[float | None, float]]) -> Object:
        feedback = [
            {"source": name, "score": score, "meta": {WEIGHT: weight}}
            for name, (score, weight) in parts.items()
        ]
        verdict = {"outcome": reward, "feedback": feedback}
        if not self._success:
            return verdict
        if self._success not in parts:
            raise EnvError(f"env.success: {unknown('reward', self._success, parts)}")
        score, _ = parts[self._success]
        return verdict | {"success": None if score is None else score >= 1}

    def _ask(self, function: str, *arguments: Any) -> Any:
        try:
            runner = _V0 if call_now(self._python, f"{_V0}:is_v0", self._id) else _V1
        except EnvError as error:
            if "No module named 'verifiers'" not in str(error):
                raise
            raise InputError(
                "verifiers is not installed. Set env.python to a virtual environment that has "
                f"it and {self._id}."
            ) from error
        return call_now(self._python, f"{runner}:{function}", self._id, self._args, *arguments)
