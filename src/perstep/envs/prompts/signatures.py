"""Calling a reward function as its author's library would: TRL, verl or perstep.

TRL's and verl's plain functions are called one at a time on the main thread, as they are at home.
Many rely on that: math-verify, for one, sets an alarm signal.
"""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

from perstep.core.errors import InputError
from perstep.core.protocols import Group, Part
from perstep.core.steps import action_message
from perstep.envs import checks, hooks, replies
from perstep.envs.base import lacking
from perstep.envs.prompts.completions import Completion

_TRLS = ("prompts", "completions", "completion_ids", "environments")
_TRLS_OTHERS = ("trainer_state", "log_metric", "log_extra")
_VERLS = ("data_source", "solution_str", "ground_truth", "extra_info")
_OURS = ("reply", "transcript", "environment")


@dataclass
class Score:
    """What a reward made of a completion. A `value` of None says that it does not apply.

    Attributes:
        steps: Each step's share of the value, if it has scored the steps.
        metrics: Other numbers, whose means are logged.
        extra: Other values, which are kept in the episode's `meta`.
    """

    value: float | None
    text: str | None = None
    steps: Sequence[checks.Mark | None] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)


class Signature(NamedTuple):
    """How one kind of function is checked against rows, and called. A `batch` gets its group."""

    preflight: Callable[[Part, Sequence[dict[str, Any]]], None]
    call: Callable[[Part, Sequence[Completion], Group], Awaitable[list[Score]]]
    batch: bool


def signature_of(function: Part) -> Signature:
    """Tell whose function it is by its parameters. One with `**kwargs` and no others is TRL's."""
    named = inspect.signature(function).parameters.keys()
    if "solution_strs" in named:
        return Signature(_require_verls_columns, _verl_batch, batch=True)
    if "solution_str" in named:
        return Signature(_require_verls_columns, _verl, batch=False)
    if named & {*_TRLS} or (hooks.takes_everything(function) and not named & {*_OURS[:2]}):
        return Signature(_require_columns, _trl, batch=True)
    return Signature(_require_bound, _ours, batch=False)


def makes_reward(part: Part, arguments: Collection[str]) -> bool:
    """Say whether this is a class or a function that returns a reward, and is not one itself."""
    if inspect.isclass(part):
        return True
    named = inspect.signature(part).parameters
    is_reward = named.keys() & {*_TRLS, *_OURS, "solution_str", "solution_strs"}
    return not (is_reward or hooks.takes_everything(part) or required(part) - {*arguments})


def required(function: Part) -> set[str]:
    """Return the parameters that have no default."""
    return {
        name
        for name, p in inspect.signature(function).parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


def _given(function: Part, offered: Mapping[str, Any]) -> Callable[[], Any]:
    return partial(function, **{k: v for k, v in offered.items() if hooks.takes(function, k)})


def _require_columns(function: Part, rows: Sequence[dict[str, Any]]) -> None:
    columns = dict.fromkeys(column for row in rows for column in row)
    if missing := required(function) - {*_TRLS, *_TRLS_OTHERS, *columns}:
        raise InputError(lacking(min(missing), columns))


async def _trl(function: Part, batch: Sequence[Completion], group: Group) -> list[Score]:
    metrics: dict[str, float] = {}
    extras: dict[str, Sequence[Any]] = {}
    has_ids = all(one.ids for one in batch)
    if not has_ids and "completion_ids" in required(function):
        raise InputError("it takes completion_ids, which only a local model gives")
    absent = dict.fromkeys(required(function) - {*_TRLS, *_TRLS_OTHERS})  # other rows have them
    columns = (absent | batch[0].row).keys() - {"prompt", "completion"}
    offered: dict[str, Any] = {name: [one.row.get(name) for one in batch] for name in columns}
    offered["prompts"] = [one.prompt for one in batch]
    offered["completions"] = [one.for_trl for one in batch]
    offered["completion_ids"] = [one.ids for one in batch]
    offered = deepcopy(offered) | {
        "trainer_state": SimpleNamespace(global_step=group.update, max_steps=group.updates),
        "log_metric": lambda name, value: metrics.update({name: float(value)}),
        "log_extra": lambda column, values: extras.update({column: values}),
    }
    if batch[0].environment is not None:
        offered["environments"] = [one.environment for one in batch]
    values = _one_each(await hooks.call_on_main(_given(function, offered)), batch)
    scores = [Score(_number(value), metrics=metrics) for value in values]
    for column, cells in extras.items():
        for score, cell in zip(scores, cells, strict=False):
            score.extra[column] = cell
    return scores


def _require_verls_columns(function: Part, rows: Sequence[dict[str, Any]]) -> None:
    if missing := required(function) - {*_VERLS, *(f"{name}s" for name in _VERLS)}:
        raise InputError(f'give {min(missing)} in a table: {{name="...", {min(missing)}=...}}')
    for row in rows:
        if not row.keys() & {"reward_model", "ground_truth"}:
            raise InputError(lacking("ground_truth", row))


def ground_truth(row: dict[str, Any]) -> Any:
    """Return a column of that name, or else the value that verl keeps in `reward_model`."""
    verls = row.get("reward_model")
    return ((verls if isinstance(verls, dict) else {}) | row).get("ground_truth")


def _verls(one: Completion) -> dict[str, Any]:
    row = deepcopy(one.row)
    turns = {"num_turns": 2 * len(one.episode.steps), "rollout_reward_scores": {}}
    return {
        "data_source": row.get("data_source"),
        "solution_str": one.text,
        "ground_truth": ground_truth(row),
        "extra_info": (row.get("extra_info") or {}) | turns,
    }


async def _verl(function: Part, batch: Sequence[Completion], group: Group) -> list[Score]:
    called = (hooks.call_on_main(_given(function, _verls(one))) for one in batch)
    return list(map(_verls_score, await asyncio.gather(*called)))


async def _verl_batch(function: Part, batch: Sequence[Completion], group: Group) -> list[Score]:
    each = list(map(_verls, batch))
    offered = {f"{name}s": [one[name] for one in each] for name in _VERLS}
    results = await hooks.call_on_main(_given(function, offered))
    return list(map(_verls_score, _one_each(results, batch)))


def _verls_score(result: Any) -> Score:
    if not isinstance(result, Mapping):
        return Score(_number(result))
    if "score" not in result:
        raise InputError(f"it returned a dict with no score: {result!r:.80}")
    score = Score(_number(result["score"]))
    for name in sorted(result.keys() - {"score"}):
        value = result[name].tolist() if hasattr(result[name], "tolist") else result[name]
        (score.metrics if isinstance(value, Real) else score.extra)[name] = value
    return score


def _require_bound(function: Part, rows: Sequence[dict[str, Any]]) -> None:
    checks.require(function)
    for row in rows:
        checks.bound(function, row, [], reply="", environment=None)


async def _ours(function: Part, batch: Sequence[Completion], group: Group) -> list[Score]:
    return await asyncio.gather(*(_our_score(function, one) for one in batch))


async def _our_score(function: Part, one: Completion) -> Score:
    reply = replies.words(action_message(one.episode.steps[-1]))
    offered = {"reply": reply, "environment": one.environment}
    result = await hooks.call(checks.bound(function, one.row, one.transcript, **offered))
    if result is None:
        return Score(None)
    if not isinstance(result, list):
        mark = checks.Mark.of(result)
        return Score(mark.score, mark.text, extra=mark.model_dump(include={"answer", "criteria"}))
    if len(result) != len(one.episode.steps):
        raise InputError(f"it scored {len(result)} steps, of {len(one.episode.steps)}")
    marks = [None if item is None else checks.Mark.of(item) for item in result]
    return Score(math.fsum(mark.score for mark in marks if mark), steps=marks)


def _one_each(returned: Any, batch: Sequence[Completion]) -> list[Any]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(batch):
        raise InputError(f"it must return a list of {len(batch)} scores, not {returned!r:.80}")
    return list(values)


def _number(value: Any) -> float | None:
    if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
        raise InputError(f"a score must be a finite number or None, not {value!r:.80}")
    return None if value is None or math.isnan(value) else float(value)
