"""One episode's link to an OpenEnv environment: on a server, or in this process."""

import asyncio
import inspect
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, get_args, get_type_hints

import httpx
from openenv.core import GenericEnvClient
from openenv.core.env_server import (
    Action,
    CallToolAction,
    MCPEnvironment,
    deserialize_action,
    serialize_observation,
)
from pydantic import ValidationError

from perstep.core.errors import InputError, explain, log
from perstep.envs import schemas
from perstep.envs.adapters.episode_rng import EpisodeRNG

_FULL = "CAPACITY_REACHED"
_DAY = 86_400  # step_timeout is the limit that counts


class Reply(NamedTuple):
    observation: dict[str, Any]
    reward: float | None
    done: bool


class Session(Protocol):
    schema: dict[str, Any]  # of an action

    def reset(self, arguments: dict[str, Any]) -> Reply: ...

    def fault(self, action: dict[str, Any]) -> str | None:
        """Return what is wrong with an action, if anything."""

    def step(self, action: dict[str, Any]) -> Reply: ...

    def close(self) -> None: ...


class Remote:
    """A WebSocket session. While the server has none free, `reset` waits."""

    def __init__(self, url: str) -> None:
        self._url, self.schema = url, _action_schema(url)
        self._client: Any = None

    def reset(self, arguments: dict[str, Any]) -> Reply:
        pause = 0.05
        while True:
            self._client = GenericEnvClient(self._url, message_timeout_s=_DAY).sync()
            try:
                return _reply(self._client.connect().reset(**arguments))
            except RuntimeError as error:
                if _FULL not in str(error):
                    raise
            self.close()
            _warn_of_waiting(self._url)
            time.sleep(pause := min(2 * pause, 1))

    def fault(self, action: dict[str, Any]) -> str | None:
        return schemas.fault(action, self.schema)

    def step(self, action: dict[str, Any]) -> Reply:
        return _reply(self._client.step(action))

    def close(self) -> None:
        if self._client is not None:
            self._client.close()


class Local:
    """An `Environment` of the user's. Its calls are made as OpenEnv's server makes them."""

    def __init__(self, make: Callable[[], Any], seed: int) -> None:
        self._dice, self._loop = EpisodeRNG(seed), asyncio.Runner()
        self._env = self._dice.call(make)
        self._action = _action_class(self._env)
        self.schema = self._action.model_json_schema()

    def reset(self, arguments: dict[str, Any]) -> Reply:
        method = self._method("reset")
        taken = inspect.signature(method).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in taken.values())
        return self._call(method, **{k: v for k, v in arguments.items() if takes_all or k in taken})

    def fault(self, action: dict[str, Any]) -> str | None:
        try:
            deserialize_action(action, self._action)
        except ValidationError as error:
            return explain(error)
        return None

    def step(self, action: dict[str, Any]) -> Reply:
        return self._call(self._method("step"), deserialize_action(action, self._action))

    def close(self) -> None:
        try:
            self._env.close()
        finally:
            self._loop.close()

    def _method(self, name: str) -> Any:
        waiting = getattr(self._env, f"{name}_async")
        is_inherited = waiting.__qualname__ == f"Environment.{name}_async"
        return getattr(self._env, name) if is_inherited else waiting

    def _call(self, method: Any, /, *args: Any, **kwargs: Any) -> Reply:
        observation = self._dice.call(method, *args, **kwargs)
        if inspect.iscoroutine(observation):
            observation = self._dice.call(self._loop.run, observation)
        data = serialize_observation(observation)
        return Reply(data["observation"], data["reward"], data["done"])


def _reply(result: Any) -> Reply:
    metadata = {"metadata": result.metadata} if result.metadata else {}
    return Reply(result.observation | metadata, result.reward, result.done)


def _action_class(env: Any) -> Any:
    """Return the type of `step`'s argument, or else the first parameter of `Environment[...]`."""
    if not hasattr(env, "step_async"):
        raise InputError(f"env.environment must make an OpenEnv Environment, not {env!r:.60}")
    if isinstance(env, MCPEnvironment):
        return CallToolAction
    bases = getattr(env, "__orig_bases__", ())
    for kind in (*get_type_hints(env.step).values(), *(a for b in bases for a in get_args(b))):
        if inspect.isclass(kind) and issubclass(kind, Action) and kind is not Action:
            return kind
    raise InputError(f"{type(env).__name__}.step must be annotated with the class of its action")


@lru_cache(maxsize=16)
def _action_schema(url: str) -> dict[str, Any]:
    try:
        is_local = httpx.URL(url).host in ("localhost", "127.0.0.1", "::1")
        response = httpx.get(f"{url}/schema", timeout=30, trust_env=not is_local)
        return dict(response.raise_for_status().json()["action"])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"no OpenEnv server answers at {url}/schema: {cause}") from error


@lru_cache(maxsize=16)
def _warn_of_waiting(url: str) -> None:
    log.warning(
        f"{url} has no free session, so episodes wait, each for at most step_timeout. "
        "Set concurrency to the server's max_concurrent_envs."
    )
