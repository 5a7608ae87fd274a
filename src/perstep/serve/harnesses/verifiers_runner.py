"""Plays a `verifiers.v1` taskset. It runs in the user's Python, so it imports none of perstep."""

import asyncio
import functools
import inspect
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from pydantic import BaseModel, ValidationError
from verifiers.v1.utils import loaders

ENDLESS = 10_000  # how many tasks are drawn from a taskset that has no end

_serving: dict[Any, asyncio.Future[None]] = {}
_servers: set[asyncio.Task[None]] = set()
_traces: dict[str, list[Any]] = {}  # those of each running episode, by its base URL


def tasks(
    id: str, args: dict[str, Any], eval_taskset: dict[str, Any] | None, limit: int | None
) -> list[list[Any]]:
    """Return the data of the taskset's tasks, and of those that `eval_taskset` selects."""

    def rows(taskset: Any) -> list[Any]:
        count = limit or (ENDLESS if taskset.INFINITE else None)
        chosen = taskset.take(count) if count else taskset
        return [task.data.model_dump(mode="json", exclude_unset=True) for task in chosen]

    taskset = _environment(id, json.dumps(args)).taskset
    if eval_taskset is None:
        return [rows(taskset), []]
    if eval_taskset.keys() & {"id", "task"}:
        raise ValueError("env.eval_taskset chooses tasks, and cannot change `id` or `task`")
    other = _config(id, args | {"taskset": args.get("taskset", {}) | eval_taskset})
    return [rows(taskset), rows(loaders.load_taskset(other.taskset))]


def services(id: str, args: dict[str, Any], row: Any) -> list[str]:
    """Refuse what is unsafe to run here, and return the servers that it is set to use."""
    env = _environment(id, json.dumps(args))
    task = _task(env, row)
    hooks = [*task.hooks("reward"), *task.hooks("metric")]
    scores_in_runtime = type(task).finalize is not vf.Task.finalize or any(
        "runtime" in inspect.signature(hook).parameters for hook in hooks
    )
    for name, harness in env.config.agent_harnesses().items():
        if getattr(env.config, name).runtime.type != "subprocess":
            continue
        runs_code = scores_in_runtime or loaders.harness_class(harness.id).EXECUTES_CODE
        if (runs_code or task.NEEDS_CONTAINER) and "runtime" not in args.get(name, {}):
            raise ValueError(
                f"{id} runs programs, which the model may have written. Say where: set "
                f"env.args.{name}.runtime.type to docker, or to subprocess for no sandbox."
            )
        # Without uv, verifiers installs it in the home folder, from a script on the web if need be.
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
        if not shutil.which("uv"):
            raise ValueError("verifiers starts its harnesses with uv: install it beside verifiers")
    return list(_services(env.config))


async def play(id: str, args: dict[str, Any], row: Any, base_url: str) -> dict[str, Any]:
    """Play one episode, and return its reward, and each part's score and weight."""
    env = _environment(id, json.dumps(args))
    await _start(env)
    client = vf.EvalClientConfig(base_url=base_url, api_key_var="PERSTEP_NO_KEY")
    started = _traces[base_url] = []
    try:
        context = vf.ModelContext(model="policy", client=client)
        episode = await env.run_episode(_task(env, row), context, on_trace=started.append)
    finally:
        del _traces[base_url]
    ours = [trace for trace in started if trace.agent.config.client == client]
    if not env.complete(episode) or not all(trace.ok for trace in ours):
        errors = [*episode.errors, *(error for trace in started for error in trace.errors)]
        raise RuntimeError(f"{errors[0].type}: {errors[0].message}" if errors else "it is not ok")
    if len(ours) != 1:
        raise ValueError(f"the policy must have one run in an episode, and it had {len(ours)}")
    [trace] = ours
    if not trace.agent.trainable:
        raise ValueError(f"the policy plays {trace.agent.name}, which {id} does not train")
    if unscored := [name for name, reward in trace.rewards.items() if reward is None]:
        raise RuntimeError(f"{unscored[0]} gave no score: {trace.stop_condition}")
    parts = {name: (score, 0) for name, score in trace.metrics.items()}
    parts |= {name: (reward.score, reward.weight) for name, reward in trace.rewards.items()}
    return {"scores": {"reward": trace.reward, "parts": parts}, "steps": {}}


async def stop(base_url: str) -> None:
    """Let an episode's runs take no more turns."""
    for trace in _traces.get(base_url, []):
        trace.stop("max_turns")


@functools.cache
def _environment(id: str, args: str) -> Any:
    """Load it with defaults that stay on this machine, and with one seat for the policy."""
    config = _config(id, json.loads(args))
    seats = {name: seat for name, seat in config if isinstance(seat, vf.AgentConfig)}
    free = [name for name, seat in seats.items() if seat.client is None]
    if len(free) != 1 or seats[free[0]].model:
        raise ValueError(
            f"the policy takes one seat of {id}, which has {', '.join(seats)}. Give each other "
            "seat, and not that one, a server: "
            'env.args.SEAT={model="NAME", client={type="eval", base_url="URL"}}'
        )
    for name, seat in seats.items():
        local: dict[str, Any] = {}
        if "runtime" not in seat.model_fields_set:  # or it would be a hosted sandbox
            local["runtime"] = vf.SubprocessConfig()
        is_bare = local.get("runtime", seat.runtime).type == "subprocess"
        if is_bare and seat.harness is None and loaders.default_harness_id(id) == "bash":
            local["harness"] = loaders.harness_config_type("null")(id="null")  # which has no shell
        if name in free:  # a second attempt's steps would join those of the first
            local["retries"] = vf.RetryConfig()
        setattr(config, name, seat.model_copy(update=local))
    return loaders.load_environment(config)


def _config(id: str, args: dict[str, Any]) -> Any:
    try:
        return loaders.resolve_env_config(args | {"taskset": args.get("taskset", {}) | {"id": id}})
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _task(env: Any, row: Any) -> Any:
    kind = env.taskset.task_type()
    return kind(kind.data_type().model_validate(row), env.config.taskset.task)


def _services(config: Any) -> Iterator[str]:
    """Yield the URL of each model in a config, and the name of each remote runtime."""
    if isinstance(config, vf.BaseClientConfig):
        yield config.base_url
    elif isinstance(config, list):
        for item in config:
            yield from _services(item)
    elif isinstance(config, BaseModel):
        for name, value in config:
            is_runtime = name == "runtime" and isinstance(value, BaseModel)
            if is_runtime and not vf.runtimes.runtime_is_local(value):
                yield value.type
            yield from _services(value)


async def _start(env: Any) -> None:
    """Start the environment's shared tool servers once. They stop when this process ends."""

    async def serve(ready: asyncio.Future[None]) -> None:
        try:
            async with env.serving():
                if env._runs_local():
                    # A shared proxy keeps a client for every base URL, and each episode has its
                    # own. Without one, an episode has a proxy that ends with it.
                    env._interception = None
                ready.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            ready.set_exception(error)

    if env not in _serving:
        _serving[env] = asyncio.Future()
        _servers.add(asyncio.create_task(serve(_serving[env])))
    await asyncio.shield(_serving[env])
