"""The one interface of a model, whatever its role: policy, judge, teacher or simulated user."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from itertools import count
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from perstep.core.episode import Message, Step, Tool, canonical
from perstep.core.errors import InputError
from perstep.core.settings import PolicySettings
from perstep.core.steps import action_message
from perstep.models.reply_format import FREE, ReplyFormat, requested_format
from perstep.models.usage import rough_tokens

Act: TypeAlias = Callable[[list[Message], list[Tool], Sequence[str] | None], Awaitable[Step]]
"""Messages, tools and choices to a step that holds the action."""


class Turn(NamedTuple):
    """A step that was taken, and what the policy was shown for it."""

    messages: list[Message]
    tools: list[Tool]
    step: Step


class Request(NamedTuple):
    """What a model is asked for one reply.

    Attributes:
        choices: The texts of which the reply must be one.
        past: Earlier turns, whose sampled ids a local model reads in place of their text.
        begun: Pieces of this reply that were sampled before.
        start: Words that the reply goes on from, after any pieces.
        pause: Ends the reply early once it holds for the text so far, if the model can do that.
        watch: Is given as much of the reply as is certain, after each token of a local model.
        draw: Tells apart the requests that share a seed. By default, the number of past turns.
        format: What the reply must be, where it has no `choices`.
    """

    messages: list[Message]
    tools: Sequence[Tool] = ()
    choices: Sequence[str] | None = None
    seed: int = 0
    past: Sequence[Turn] = ()
    begun: Sequence[Step] = ()
    start: str = ""
    pause: Callable[[str], bool] | None = None
    watch: Callable[[Message], None] | None = None
    draw: int | None = None
    format: ReplyFormat = FREE

    @property
    def opening(self) -> str:
        """The text that the reply begins with."""
        return "".join(step.text for step in self.begun) + self.start

    @property
    def seeds(self) -> tuple[int, int]:
        """All that the reply's randomness comes from."""
        return self.seed, len(self.past) if self.draw is None else self.draw


class Policy(Protocol):
    """Whatever plays an episode: a model, or an agent that is built around one."""

    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> AbstractContextManager[Act]:
        """Open an episode in which `past` has happened. Its randomness comes from `seed` alone."""


class Model(ABC):
    """A model that is local or behind a URL. A subclass needs only `generate`.

    Attributes:
        prefills: Whether it can go on from a reply that has begun.
        max_context: The most tokens of a prompt and its reply, if that is known.
        image_tokens: How many tokens an image takes, or 0 if the model cannot see.
    """

    prefills = False
    max_context: int | None = None
    image_tokens = 0
    _settings = PolicySettings()

    @abstractmethod
    async def generate(self, request: Request) -> Step:
        """Return a step whose action is the whole reply so far, its opening included."""

    def with_sampling(self, **changes: Any) -> Self:
        """Return this model with other sampling settings. The two share their batches."""
        twin = copy(self)
        twin._settings = self._settings.model_copy(update=changes)
        return twin

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
        """Open an episode in which `past` has happened. Its randomness comes from `seed` alone."""
        draws = count(len(past))
        yield lambda messages, tools, choices: self.generate(
            Request(messages, tools, choices, seed, draw=next(draws), format=requested_format())
        )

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
        """Return one message, whatever the model's own sampling settings are.

        `max_tokens` is for the answer. A model that thinks gets room for that on top.
        """
        sampling = PolicySettings(
            temperature=temperature, max_tokens=max_tokens + self.thinking_room
        )
        model = self.with_sampling(**sampling.model_dump())
        return action_message(await model.generate(Request(messages, tools, choices, seed)))

    async def probabilities(
        self, prompts: Sequence[list[Message]], choices: Sequence[str]
    ) -> list[list[float] | None]:
        """Return the choices' probabilities after each prompt, or None where there are none."""
        raise InputError(f"{type(self).__name__} gives no probabilities of choices")

    @property
    def thinking_room(self) -> int:
        """The tokens that a reply needs besides its answer, for a model that is known to think."""
        return 0

    def count(self, text: str) -> int:
        """Return how many tokens a text has, or a cautious estimate."""
        return rough_tokens(text)

    def count_prompt(self, messages: list[Message], tools: Sequence[Tool], start: str = "") -> int:
        """Return how many tokens a reply would follow, or a cautious estimate."""
        return self.count(canonical([messages, tools, start]))


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Return a text up to the earliest of the stop strings in it."""
    return min([text, *(text.partition(stop)[0] for stop in stops)], key=len)
