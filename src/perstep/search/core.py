"""What a strategy is given, and what it returns. A node of the tree is an ordinary episode."""

from collections.abc import Awaitable, Callable, Sequence
from random import Random
from typing import Protocol, TypeAlias

from perstep.episode import Episode, Message


class OutOfBudgetError(Exception):
    """The budget has no room for what was asked. The search ends with the best that it has."""


class Search(Protocol):
    """One search: over a task's episode, or over one reply of a conversation.

    Attributes:
        root: The open episode that it starts from. Its steps, if any, are past changing.
        executes: Whether a proposed step is run in a fork, and so has an observation.
        nodes: Every episode that was proposed, in order.
    """

    root: Episode
    executes: bool
    nodes: list[Episode]
    random: Random

    async def propose(
        self,
        node: Episode,
        n: int = 1,
        *,
        keep: int | None = None,
        steps: int | None = 1,
        advice: str | None = None,
        start: str = "",
        temperature: float | None = None,
        model: str | None = None,
    ) -> list[Episode]:
        """Return up to `n` branches of `node`, each `steps` steps longer, or played to its end.

        One that can go on is `open`. They keep the node's first `keep` steps, by default all.
        The first new step is shown `advice`, begins with `start`, and is written by `model`.
        """

    async def score(self, nodes: Sequence[Episode]) -> list[float | None]:
        """Judge the nodes, without their outcome or reference, and return a number for each."""

    def step_scores(self, node: Episode) -> list[float | None]:
        """Return the judge's score of each step of a node that was scored."""

    def critique(self, node: Episode, place: int = -1) -> str:
        """Return the judge's words on a step of a node that was scored, if it had any."""

    async def ask(
        self, messages: list[Message], *, choices: Sequence[str] | None = None, tokens: int = 256
    ) -> str:
        """Return a reply of the judge's model, or else of the policy's."""


Strategy: TypeAlias = Callable[..., Awaitable[Episode]]
"""`async def name(search, *, settings) -> Episode`, which returns the node that it chose."""
