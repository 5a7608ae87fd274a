"""Plays an environment written for `verifiers.load_environment`. It imports none of perstep."""

import functools
import gc
import importlib.util
import json
import logging
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import verifiers as vf

_MODEL_CLIENTS = {"OpenAI", "AsyncOpenAI", "Anthropic", "AsyncAnthropic"}
_REWARD_ERROR = re.compile(r"Error calling (?:group )?reward function (.+?): (.*)", re.DOTALL)
_unscored: dict[str, Any] = {}  # the state of each episode that has ended, by its base URL
_taken: set[int] = set()  # the clients that earlier environments made for themselves
_raised: ContextVar[dict[str, str]] = ContextVar("raised")  # in this episode, by function


class _RewardErrors(logging.Handler):
    """A rubric scores a function that raises as 0, and says so only in its log."""

    def emit(self, record: logging.LogRecord) -> None:
        if found := _REWARD_ERROR.match(record.getMessage()):
            _raised.get({})[found[1]] = found[2]


logging.getLogger("verifiers").addHandler(_RewardErrors())


def is_v0(id: str) -> bool:
    """Say whether an environment has a `load_environment`, and refuse it if that cannot run."""
    name = id.rpartition("/")[2].partition("@")[0].replace("-", "_")
    try:
        is_written_so = hasattr(importlib.import_module(name), "load_environment")
    except (ImportError, AttributeError) as error:
        if error.name == name:  # it may be a taskset that comes with verifiers
            return False
        is_written_so = "'verifiers" in str(error) and "verifiers.v1" not in str(error)
        if error.name == "datasets" and not hasattr(vf, "Client"):  # 0.4 does not bring it
            spec = importlib.util.find_spec(name)
            is_written_so = "load_environment" in Path(str(spec and spec.origin)).read_text("utf-8")
        if not is_written_so:
            raise
    if is_written_so and not hasattr(vf, "Client"):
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
    """Refuse what cannot be played, and return the servers that it has clients for."""
    env, used = _environment(id, json.dumps(args))
    if env.message_type != "chat":
        raise ValueError(f"{id} completes plain text, and perstep plays only chats")
    if any(kind.__module__.startswith("verifiers.v1") for kind in type(env).__mro__):
        raise ValueError(f"{id} uses a draft of verifiers.v1, and perstep plays that of 0.4")
    return used


async def play(id: str, args: dict[str, Any], row: Any, base_url: str) -> dict[str, Any]:
    """Play one episode. Return its steps' own rewards, and its scores unless they need a group."""
    env, _ = _environment(id, json.dumps(args))
    config = vf.ClientConfig(api_base_url=base_url, api_key_var="PERSTEP_NO_KEY")
    client = vf.clients.resolve_client(config)
    try:
        state = await env.rollout(row, client, "policy", dict(env.sampling_args))
        # An empty reply, or a call that the environment stops at, is the policy's doing.
        error = state["error"]
        if error and not isinstance(error, vf.EmptyModelResponseError | vf.ToolError):
            await _clean_up(env, state)
            raise RuntimeError(f"{type(error).__name__}: {error.__cause__ or error}")
        # Scoring gives every step that has no reward the episode's, so they are read first.
        rewarded = (step for step in state["trajectory"] if step["reward"] is not None)
        steps = {step["response"].id: step["reward"] for step in rewarded}
        _unscored[base_url] = state
        is_grouped = any(map(_scores_groups, _rubrics(env.rubric)))
        [scores] = [None] if is_grouped else await score_group(id, args, [base_url])
        return {"scores": scores, "steps": steps}
    finally:
        await client.close()


async def score_group(id: str, args: dict[str, Any], base_urls: list[str]) -> list[dict[str, Any]]:
    """Return the reward of each of these episodes, and each part's score and weight."""
    env, _ = _environment(id, json.dumps(args))
    states = [_unscored.pop(url) for url in base_urls]
    raised: dict[str, str] = {}
    _raised.set(raised)
    try:
        await env.rubric.score_group(states)
    finally:
        for state in states:
            await _clean_up(env, state)
    weights = {
        function.__name__: weight
        for rubric in _rubrics(env.rubric)
        for function, weight in zip(rubric.funcs, rubric.weights, strict=True)
    }
    for name, cause in raised.items():
        if weights.get(name):
            raise RuntimeError(f"the reward function {name} raised: {cause}")

    def parts(state: Any) -> dict[str, Any]:
        scores = state["metrics"] | dict.fromkeys(raised)
        return {name: (score, weights.get(name, 0)) for name, score in scores.items()}

    return [{"reward": state["reward"], "parts": parts(state)} for state in states]


async def _clean_up(env: Any, state: Any) -> None:
    if hasattr(env.rubric, "cleanup"):  # which early releases lack
        await env.rubric.cleanup(state)


def _scores_groups(rubric: Any) -> bool:
    is_its_own = not type(rubric).score_group.__module__.startswith("verifiers.")
    return is_its_own or bool(rubric._get_group_reward_funcs())


@functools.cache
def _environment(id: str, args: str) -> tuple[Any, list[str]]:
    """Load it, on the main thread since it handles signals, and list the services that it uses."""
    before = dict(_clients())
    env = vf.load_environment(id, **json.loads(args))
    ours = {key: service for key, service in _clients() if key not in _taken}
    _taken.update(ours.keys() - before.keys())
    return env, sorted(set(ours.values()))


def _clients() -> Iterator[tuple[int, str]]:
    """Yield each client in this process and its service. Only a closure may hold a judge's."""
    for thing in gc.get_objects():
        if type(thing).__name__ in _MODEL_CLIENTS:
            yield id(thing), str(thing.base_url)
        elif type(thing).__name__.endswith("SandboxClient"):
            yield id(thing), "Prime's sandboxes"


def _rubrics(rubric: Any) -> Iterator[Any]:
    yield rubric
    of_members = (env.rubric for env in getattr(rubric, "env_map", {}).values())
    for inner in (*getattr(rubric, "rubrics", ()), *of_members):
        yield from _rubrics(inner)
