"""Plays an environment written for `verifiers.load_environment`. It imports none of perstep."""

import functools
import gc
import importlib
import json
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import verifiers as vf

_MODEL_CLIENTS = {"OpenAI", "AsyncOpenAI", "Anthropic", "AsyncAnthropic"}
_raised: ContextVar[list[str]] = ContextVar("raised")


class _RewardErrors(logging.Handler):
    """A rubric scores a function that raises as 0, and says so only in its log."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Error calling reward function"):
            _raised.get([]).append(record.getMessage())


logging.getLogger("verifiers.rubrics").addHandler(_RewardErrors())


def is_v0(id: str) -> bool:
    """Say whether an environment has a `load_environment`, and refuse it if that cannot run."""
    name = id.rpartition("/")[2].partition("@")[0].replace("-", "_")
    try:
        is_written_so = hasattr(importlib.import_module(name), "load_environment")
    except (ImportError, AttributeError) as error:
        if error.name == name:  # it may be a taskset that comes with verifiers
            return False
        if "'verifiers" not in str(error) or "verifiers.v1" in str(error):
            raise
        is_written_so = True
    if is_written_so and not hasattr(vf, "ClientConfig"):
        raise ValueError(
            f"{id} is written for the load_environment API, for which perstep needs "
            f"'verifiers>=0.1.11,<0.4', and this is {vf.__version__}"
        )
    return is_written_so


async def tasks(
    id: str, args: dict[str, Any], eval_taskset: dict[str, Any] | None, limit: int | None
) -> list[list[Any]]:
    """Return the rows of its training set and of its evaluation set."""
    if eval_taskset is not None:
        raise ValueError(f"{id} is not a taskset, so leave env.eval_taskset out")
    env, _ = _environment(id, json.dumps(args))
    sets = env.build_dataset(), env.build_eval_dataset()
    return [[] if rows is None else rows.to_list()[:limit] for rows in sets]


async def services(id: str, args: dict[str, Any], row: Any) -> list[str]:
    """Refuse what would be scored wrongly, and return the servers that it has clients for."""
    env, used = _environment(id, json.dumps(args))
    if env.message_type != "chat":
        raise ValueError(f"{id} completes plain text, and perstep plays only chats")
    for rubric in _rubrics(env.rubric):
        kind = type(rubric)
        names = [function.__name__ for function in rubric._get_group_reward_funcs()]
        if (
            kind.score_rollout is vf.Rubric.score_rollout
            and kind.score_group is not vf.Rubric.score_group
        ):
            names.append(f"{kind.__name__}.score_group")
        if names:
            raise ValueError(
                f"{names[0]} scores a group of episodes together, and perstep has verifiers score "
                "each alone. Take it out of the rubric, and write it as a judge."
            )
    return used


async def play(id: str, args: dict[str, Any], row: Any, base_url: str) -> dict[str, Any]:
    """Play one episode, and return its reward, each function's score, and steps' own rewards."""
    env, _ = _environment(id, json.dumps(args))
    config = vf.ClientConfig(api_base_url=base_url, api_key_var="PERSTEP_NO_KEY")
    client = vf.clients.resolve_client(config)
    _raised.set(raised := [])
    try:
        state = await env.rollout(row, client, "policy", dict(env.sampling_args))
        rewarded = (step for step in state["trajectory"] if step["reward"] is not None)
        steps = {step["response"].id: step["reward"] for step in rewarded}
        await env.rubric.score_group([state])  # which gives the other steps the episode's reward
        if hasattr(env.rubric, "cleanup"):
            await env.rubric.cleanup(state)
    finally:
        await client.close()
    # An empty reply and a call that the environment stops at are the policy's doing, and count.
    error = state["error"]
    if error and not isinstance(error, vf.EmptyModelResponseError | vf.ToolError):
        raise RuntimeError(f"{type(error).__name__}: {error.__cause__ or error}")
    for rubric in _rubrics(env.rubric):
        for function, weight in zip(rubric.funcs, rubric.weights, strict=True):
            said = (text for text in raised if f" {function.__name__}: " in text)
            if text := next(said, None):
                state["metrics"].pop(function.__name__, None)
                if weight:
                    raise RuntimeError(text)
    return {"reward": state["reward"], "parts": state["metrics"], "steps": steps}


@functools.cache
def _environment(id: str, args: str) -> tuple[Any, list[str]]:
    """Load it, on the main thread since it handles signals, and list the services that it uses."""
    return vf.load_environment(id, **json.loads(args)), sorted(set(_clients()))


def _clients() -> Iterator[str]:
    """Name what this process has clients for. A judge's is often held only by a closure."""
    for thing in gc.get_objects():
        if type(thing).__name__ in _MODEL_CLIENTS:
            yield str(thing.base_url)
        elif type(thing).__name__.endswith("SandboxClient"):
            yield "Prime's sandboxes"


def _rubrics(rubric: Any) -> Iterator[Any]:
    yield rubric
    of_members = (env.rubric for env in getattr(rubric, "env_map", {}).values())
    for inner in (*getattr(rubric, "rubrics", ()), *of_members):
        yield from _rubrics(inner)
