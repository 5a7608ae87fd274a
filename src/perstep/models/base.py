"""What a search asks of a policy: one reply, or the next part of one, outside any conversation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

from perstep.core.episode import Message, Step, Tool
from perstep.core.protocols import Turn


class Prompt(NamedTuple):
    """The reply opens with the pieces in `begun`, and then with `start`.

    A policy that can will stop early once `pause` holds for the reply's text so far.
    """

    messages: list[Message]
    tools: Sequence[Tool] = ()
    choices: Sequence[str] | None = None
    seed: int = 0
    past: Sequence[Turn] = ()
    begun: Sequence[Step] = ()
    start: str = ""
    pause: Callable[[str], bool] | None = None

    @property
    def opening(self) -> str:
        return "".join(step.text for step in self.begun) + self.start


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Return a text up to the earliest of the stop strings in it."""
    return min([text, *(text.partition(stop)[0] for stop in stops)], key=len)


class Writer(Protocol):
    """A policy that a search can steer."""

    @property
    def prefills(self) -> bool:
        """Whether it can go on from a reply that has begun."""

    def with_sampling(self, **changes: Any) -> Self:
        """Return it with other sampling settings."""

    async def write(self, prompt: Prompt) -> Step:
        """Return a step whose action is the whole reply so far, its opening included."""
