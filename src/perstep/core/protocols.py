"""The protocols that a user's own code fits, and loading such a part by name."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, runtime_checkable

from perstep.core.episode import Episode, Feedback, Message, Step, Tool

Part: TypeAlias = Callable[..., Any]
Metrics: TypeAlias = dict[str, float]


class Action(str):
    """What an environment's `step` receives: the text, and the tool calls parsed from it.

    Each call is `{"id", "type", "function": {"name", "arguments"}}`, the arguments a JSON string.
    `images` has the `data:` URL of each image that the policy made. `reasoning` is what the model
    thought first, which is no part of the text. A reply that `has_unreadable_call` has that call
    in its text, and makes none.
    """

    tool_calls: list[dict[str, Any]]
    images: Sequence[str] = ()
    reasoning: str = ""
    has_unreadable_call: bool = False

    def __new__(cls, text: str, tool_calls: Sequence[dict[str, Any]] = ()) -> Self:
        action = super().__new__(cls, text)
        action.tool_calls = list(tool_calls)
        return action


class Env(Protocol):
    """Gymnasium's shape, over text. Any method may be `async`. One instance plays once.

    It may have `fork()`, which returns an independent copy of itself as it stands, or `fork(seed)`,
    whose copy draws all later chance from `seed`. It may have `preflight(tasks)`, which is called
    once before a run with the rows of `env.data`, and raises if they or its settings will not do.
    """

    def reset(self, *, seed: int, options: dict[str, Any]) -> Any:
        """Return `observation, info`."""

    def step(self, action: Action) -> Any:
        """Return `observation, reward, terminated, truncated, info`."""


class ContextOverflowError(Exception):
    """The conversation leaves the policy no room to act."""


Act: TypeAlias = Callable[[list[Message], list[Tool], Sequence[str] | None], Awaitable[Step]]
"""Messages, tools and choices to a step that holds the action."""


class Policy(Protocol):
    """Whatever chooses actions."""

    def conversation(self, seed: int) -> AbstractContextManager[Act]:
        """Open one episode's conversation, whose randomness comes from `seed` alone."""


class Chat(Protocol):
    """A model that helps and does not learn: a judge, a simulated user, a writer of feedback.

    One that can see has `image_tokens`: how many an image takes.
    """

    max_context: int | None

    def count(self, text: str) -> int:
        """Return how many tokens a text has, or a cautious estimate."""

    async def reply(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Tool] = (),
        choices: Sequence[str] | None = None,
        seed: int = 0,
        temperature: float = 0.0,
        max_tokens: int = 256,
    ) -> Message:
        """Return the next message. Only a local model is sure to keep to `choices`."""

    async def odds(
        self, prompts: Sequence[list[Message]], choices: Sequence[str]
    ) -> list[list[float] | None]:
        """Return the choices' probabilities after each prompt, or None where it gave none."""


class ModelError(Exception):
    """A model could not be reached, or its answer was broken, however often it was asked."""


class Turn(NamedTuple):
    """A step that was taken, and what the policy was shown for it."""

    messages: list[Message]
    tools: list[Tool]
    step: Step


@runtime_checkable
class Resumable(Protocol):
    """A policy that remembers more of a conversation than its messages, such as sampled ids."""

    def resume(self, seed: int, past: Sequence[Turn]) -> AbstractContextManager[Act]:
        """Open a conversation in which the turns of `past` have been taken."""


Verdict: TypeAlias = Feedback | Mapping[str, Any] | float | str
Judge: TypeAlias = Callable[[list[Episode]], Iterable[tuple[Episode | Step, Verdict]]]
"""Episodes to pairs: one of them or of their steps, and a score, a text, or whole feedback."""

Stage: TypeAlias = Callable[[list[Episode]], tuple[list[Episode], Metrics]]
"""One entry of a recipe, ready to run: episodes in, episodes and measurements out."""
