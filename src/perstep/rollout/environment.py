"""A user's environment behind a guard: its calls are timed, and its answers checked."""

import asyncio
import inspect
import math
from collections.abc import Callable, KeysView, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from pydantic_core import to_jsonable_python

from perstep.core import media
from perstep.core.episode import Message, Messages, Tool, canonical, valid_text
from perstep.core.errors import explain, warn_of_slips
from perstep.core.loading import describe
from perstep.core.protocols import Action, Env, Group
from perstep.core.threads import Worker
from perstep.models.reply_format import Entry, ReplyFormat
from perstep.rollout.remarks import Entries, Remark
from perstep.rollout.tasks import Task

MAX_DEPTH = 100
_UNCARRIED = (SystemExit, StopIteration, asyncio.CancelledError)  # no future can pass these on
_STEP = ("observation", "reward", "terminated", "truncated", "info")
_RETURNS = {
    "reset": ("observation", "info"),
    "step": _STEP,
    "transitions": _STEP,
    "wrap_up": ("info",),
    "score_group": ("info",),
}


class EnvError(Exception):
    """The environment raised, hung, or answered in the wrong shape."""

    remarks: Sequence[Remark] = ()  # what it had yet to say of the steps so far


class Sampled(Action):
    """An action, with how many tokens the policy read and wrote for it, if that is known."""

    usage: tuple[int, int] = (0, 0)
    is_cut: bool = False
    logprobs: list[Entry] | None = None  # if the reply's format asked for them


class Info(BaseModel):
    """The keys of `info` that mean something to perstep. Others go to the record's `meta`."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    system: str | None = None
    tools: list[Tool] | None = None
    choices: list[str] | None = None
    state: Any = None
    reference: Any = None
    feedback: Entries = []
    outcome: float | None = None
    success: bool | None = None
    context: Messages | None = None
    agent: str | None = None
    reply_limit: PositiveInt | None = None
    reply_format: ReplyFormat | None = None
    remarks: list[Remark] = []

    def model_post_init(self, _: Any) -> None:
        _warn_of_slips(tuple(self.model_extra or ()))

    @property
    def state_key(self) -> str | None:
        return None if self.state is None else canonical(self.state)


@lru_cache(maxsize=256)
def _warn_of_slips(keys: tuple[str, ...]) -> None:
    warn_of_slips(keys, Info.model_fields, "the environment's info")


class Answer(BaseModel):
    """What `reset` or `step` returned."""

    observation: Messages
    info: Info
    reward: float | None = None
    terminated: bool = False
    truncated: bool = False


class Guarded:
    """One episode's environment. Blocking calls run on a thread of its own."""

    def __init__(self, make: Callable[[], Env], timeout: float) -> None:
        self._make, self._timeout = make, timeout
        self._env: Any = None

    async def __aenter__(self) -> Self:
        self._worker = Worker()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close(self._env)
        self._worker.close()

    async def reset(self, task: Task, sample: int = 0) -> Answer:
        self._env = await self._call("the constructor", self._make)
        options = {"task": deepcopy(task.data), "sample": sample}
        result = await self._call("reset", lambda: self._env.reset(seed=task.seed, options=options))
        answer = checked("reset", result, Action(""))
        if not answer.observation:
            raise EnvError("reset returned no observation")
        return answer

    async def step(self, action: Action) -> Answer:
        result = await self._call("step", lambda: self._env.step(action))
        return checked("step", result, action)

    async def wrap_up(self) -> list[Answer]:
        """Tell an environment that cares that a limit has ended play, and return its last word."""
        if not hasattr(self._env, "wrap_up"):
            return []
        return [checked("wrap_up", [await self._call("wrap_up", self._env.wrap_up)], Action(""))]

    @property
    def instance(self) -> Any:
        return self._env

    @property
    def forks(self) -> bool:
        return callable(getattr(self._env, "fork", None))

    async def fork(self) -> Env:
        """Return a copy as it stands, which the caller must close."""
        return await self._fork(self._env, 0)

    async def become(self, original: Env, seed: int) -> bool:
        """Play on in a fork of `original`. Return whether its chance now comes from `seed`."""
        previous, self._env = self._env, await self._fork(original, seed)
        await self.close(previous)
        return _takes_seed(original)

    async def redraw(self, seed: int) -> bool:
        """Draw all later chance from `seed`, and return True, if the environment offers that."""
        return self.forks and _takes_seed(self._env) and await self.become(self._env, seed)

    async def close(self, env: Any) -> None:
        with suppress(EnvError):  # it has done its work
            if hasattr(env, "close"):
                await self._call("close", env.close)

    async def _fork(self, original: Any, seed: int) -> Env:
        arguments = {"seed": seed} if _takes_seed(original) else {}
        copy: Env = await self._call("fork", partial(original.fork, **arguments))
        if copy is original or not hasattr(copy, "step"):
            raise EnvError(f"fork must return a new environment, but returned {copy!r:.80}")
        return copy

    async def _call(self, name: str, function: Callable[[], Any]) -> Any:
        def guarded() -> Any:
            try:
                return function()
            except _UNCARRIED as error:
                raise EnvError(f"{name} raised {describe(error)}") from error

        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                result = await self._worker.call(guarded)
                return await result if inspect.isawaitable(result) else result
        except EnvError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():  # the run is being stopped
                raise
            if not deadline.expired():
                raise EnvError(f"{name} raised {describe(error)}") from error
            self._worker.abandon()
            self._worker = Worker()
            raise EnvError(
                f"{name} hung for over {self._timeout:g} s; "
                "if it is only slow, raise step_timeout or lower concurrency"
            ) from error


async def score_group(group: Group, timeout: float) -> list[Info]:
    """Return the verdict on each episode that has ended, from the environment of the first."""
    env = group.ended[0].env
    async with Guarded(lambda: env, timeout) as guard:
        infos = await guard._call("scoring", lambda: env.score_group(group))
    if not isinstance(infos, list) or len(infos) != len(group.ended):
        raise EnvError(f"score_group must return an info for each episode, not {infos!r:.80}")
    return [checked("score_group", [info], Action("")).info for info in infos]


def _takes_seed(env: Any) -> bool:
    return "seed" in inspect.signature(env.fork).parameters


def checked(method: str, result: Any, action: Action) -> Answer:
    """Return what `reset` returned, or `step` for this action, or say what is wrong with it."""
    names = _RETURNS[method]
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise EnvError(f"{method} must return ({', '.join(names)}), but returned {result!r:.80}")
    try:
        fields = dict(zip(names, plain(list(result)), strict=True))
        fields["observation"] = _messages(fields.get("observation"), action)
        fields["info"] = {} if fields["info"] is None else fields["info"]
        answer = Answer.model_validate(fields)
    except (TypeError, ValueError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else error
        raise EnvError(f"{method} returned a bad value: {cause}") from error
    if math.isinf(answer.reward or 0) or math.isinf(answer.info.outcome or 0):
        raise EnvError(f"{method} returned an infinite reward or outcome")
    return answer


def plain(value: Any, depth: int = 0) -> Any:
    """Return a copy made of JSON's types. Sets are sorted, so equal states have equal keys."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
    inner = partial(plain, depth=depth + 1)
    if isinstance(value, str):
        return valid_text(value)
    if isinstance(value, Mapping):
        return {canonical(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, list | tuple | range | KeysView):
        return list(map(inner, value))
    if isinstance(value, Fraction | Decimal):
        return float(value)
    if media.is_picture(value):
        return media.part_of(media.embedded(value))
    if hasattr(value, "tolist"):  # NumPy and torch
        return inner(value.tolist())
    return to_jsonable_python(value, fallback=repr, bytes_mode="base64")


def _messages(observation: Any, action: Action) -> list[Message]:
    """Text answers the action's tool calls, in order; with no call left it is the user's.

    Images are the user's, in one message with the user's text beside them.
    """
    items = observation if isinstance(observation, list) else [observation]
    calls = iter(action.tool_calls)
    messages: list[Message] = []
    is_open = False  # whether the last message is a user's that was made here
    for item in () if observation is None else items:
        call = next(calls, None) if isinstance(item, str) else None
        is_users = not call and (isinstance(item, str) or media.url_of(item) is not None)
        if call:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": item})
        elif is_users and is_open and any(map(media.url_of, items)):
            messages[-1]["content"] = [*_parts(messages[-1]["content"]), *_parts(item)]
        elif is_users:
            messages.append({"role": "user", "content": item if isinstance(item, str) else [item]})
        elif isinstance(item, dict) and isinstance(item.get("role"), str):
            messages.append(item)
        else:
            raise ValueError(
                f"observation: expected text or chat messages, got {item!r:.60}. "
                "A picture must be an image of Pillow's, as from Image.fromarray"
            )
        is_open = is_users
    return messages


def _parts(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]
