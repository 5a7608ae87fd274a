"""Tools and environments by the rules of TRL's `tools` and `environment_factory`.

They are not those of the `tools` environment: here arguments are passed unchecked, every error is
shown to the model, and plain calls are made one at a time on the main thread.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache, lru_cache, partial
from types import MethodType
from typing import Any

from perstep.core import media
from perstep.core.episode import Message, Tool
from perstep.core.errors import InputError, needs_extras
from perstep.core.protocols import Part
from perstep.core.steps import Call
from perstep.envs import hooks
from perstep.envs.adapters.episode_rng import EpisodeRNG
from perstep.envs.base import seed_of


@cache
def _idle(factory: Part) -> list[Any]:
    return []


def forget() -> None:
    """Drop the instances that an earlier run left."""
    _idle.cache_clear()


class Session:
    """One episode's tools. Its instance is used again once nothing refers to the session."""

    def __init__(self, functions: Sequence[Part], factory: Part | None) -> None:
        self.instance, methods = None, []
        if factory:
            idle = _idle(factory)
            self.instance = idle.pop() if idle else factory()
            weakref.finalize(self, idle.append, self.instance)
            names = [n for n, _ in inspect.getmembers(type(self.instance), inspect.isfunction)]
            if "reset" not in names:
                raise InputError(f"the environment {type(self.instance).__name__} has no reset")
            public = (n for n in names if n[0] != "_" and n not in ("reset", "get_reward"))
            methods = [getattr(self.instance, name) for name in public]
        self._tools = {tool.__name__: tool for tool in [*functions, *methods]}
        self.schemas = [
            _schema(getattr(tool, "__func__", tool), inspect.ismethod(tool))
            for tool in self._tools.values()
        ]

    async def reset(self, row: dict[str, Any], seed: int, sample: int) -> Any:
        """Return what is added to the prompt. A group starts alike, and then has its own luck."""
        self._rng = EpisodeRNG(seed_of(seed, sample))
        if self.instance is None:
            return None
        start = partial(EpisodeRNG(seed).call, partial(self.instance.reset, **deepcopy(row)))
        return await hooks.call_on_main(start)

    async def run(self, call: Call) -> Message:
        """Return the result of a call as TRL's message."""
        try:
            if call.name not in self._tools:
                raise ValueError(f"Tool {call.name} not found.")
            tool = partial(self._tools[call.name], **call.arguments)
            result = await hooks.call_on_main(partial(self._rng.call, tool))
        except Exception as error:
            result = {"error": str(error)}
        content = result if isinstance(result, list) else str(result)
        return {"role": "tool", "name": call.name, "content": content}


@lru_cache(maxsize=1024)
def _schema(function: Callable[..., Any], is_method: bool) -> Tool:
    with needs_extras():
        from transformers.utils.chat_template_utils import get_json_schema
    try:
        return dict(get_json_schema(MethodType(function, object()) if is_method else function))
    except Exception as error:  # it has errors of its own for docstrings and for annotations
        raise InputError(f"the tool {function.__name__} has no schema: {error}") from error


def own_reward(kind: Any) -> Part:
    """Return an environment's `get_reward` as a reward, which goes by the name of its class."""

    async def reward(environments: list[Any]) -> list[Any]:
        return [
            await hooks.call_on_main(one.get_reward) if type(one) is kind else None
            for one in environments
        ]

    reward.__name__ = kind.__name__
    return reward


def shown(content: Any) -> Any:
    """Return TRL's content as a message holds it here. A list that is not of parts is text."""
    if not isinstance(content, list):
        return content
    if not content or not all(isinstance(part, dict) and "type" in part for part in content):
        return str(content)
    return [part["image"] if media.is_picture(part.get("image")) else part for part in content]
