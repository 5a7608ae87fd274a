"""The protocols that environments, judges and other parts fit."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from perstep.core.episode import Episode, Feedback, Message, Step

Part: TypeAlias = Callable[..., Any]
Metrics: TypeAlias = dict[str, float]


class Action(str):
    """What an environment's `step` receives: the text, and the tool calls parsed from it.

    Each call is `{"id", "type", "function": {"name", "arguments"}}`, the arguments a JSON string.
    `images` has the `data:` URL of each image that the policy made. `reasoning` is what the model
    thought first, which is no part of the text. A reply that `has_unreadable_call` has that call
    in its text, and makes none. `transcript` has the episode's messages, up to and with this reply.
    """

    tool_calls: list[dict[str, Any]]
    images: Sequence[str] = ()
    reasoning: str = ""
    has_unreadable_call: bool = False
    transcript: Sequence[Message] = ()

    def __new__(cls, text: str, tool_calls: Sequence[dict[str, Any]] = ()) -> Self:
        action = super().__new__(cls, text)
        action.tool_calls = list(tool_calls)
        return action


class Env(Protocol):
    """Gymnasium's shape, over text. Any method may be `async`. One instance plays once.

    It may have `fork()`, which returns an independent copy of itself as it stands, or `fork(seed)`,
    whose copy draws all later chance from `seed`. It may have `preflight(tasks)`, which is called
    once before a run with the rows of `env.data`, and raises if they or its settings will not do.
    It may have `task_splits()`, which returns its own rows to train on, and those to hold out.
    It may have `score_group(group)`, which returns an `info` for each of a `Group` that has ended.
    It may list as `provides` what it gives a method only now and then, such as "comments".
    """

    def reset(self, *, seed: int, options: dict[str, Any]) -> Any:
        """Return `observation, info`."""

    def step(self, action: Action) -> Any:
        """Return `observation, reward, terminated, truncated, info`."""


class Ended(NamedTuple):
    """An episode that has ended, and the environment that played it."""

    episode: Episode
    env: Any


class Group(NamedTuple):
    """Episodes of one task, to be scored together.

    Attributes:
        earlier: The group's first episodes, which have their scores, if `ended` are branches.
        update: How many of the run's `updates` came before. For held-out tasks, all of them.
        tokenizer: The policy's, unless it is a server's.
    """

    ended: Sequence[Ended]
    earlier: Sequence[Ended] = ()
    update: int = 0
    updates: int = 1
    tokenizer: Any = None


class ContextOverflowError(Exception):
    """The conversation leaves the policy no room to act."""


class ModelError(Exception):
    """A model could not be reached, or its answer was broken, however often it was asked."""


Verdict: TypeAlias = Feedback | Mapping[str, Any] | float | str
_Pair: TypeAlias = tuple[Episode | Step, Verdict]
Judge: TypeAlias = Callable[
    [list[Episode]], Iterable[_Pair] | Awaitable[Iterable[_Pair]] | AsyncIterable[_Pair]
]
"""Episodes to pairs: one of them or of their steps, and a score, a text, or whole feedback.

A judge may be `async`.
"""
