"""Choosing what a teacher is told, and about which steps."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from perstep.core.comments import notes
from perstep.core.episode import Episode, Feedback
from perstep.core.groups import groups
from perstep.core.steps import signal
from perstep.judges.finding import Found


def solved(episodes: list[Episode]) -> Iterator[Found]:
    """Tell each step the actions of another attempt that succeeded, or failing that its comments.

    Hübotter et al. 2026, SDPO.
    """
    for group in groups(episodes):
        for episode in group:
            if other := next((e for e in group if e.success and e is not episode), None):
                actions = "\n".join(step.text for step in other.steps)
                yield episode, Feedback(source="", text=f"An attempt that succeeded:\n{actions}")
            else:
                said = list(notes(episode))
                yield from ((n.decision.step, Feedback(source="", text=n.text)) for n in said)


def culprits(
    episodes: list[Episode],
    *,
    blamed_by: str = "hindsight",
    max_blamed: Annotated[int, Field(ge=1)] = 3,
) -> list[Episode]:
    """Learn only from each episode's worst steps, and among equals from the first. HINT-SD."""

    def narrowed(episode: Episode) -> Episode:
        scores = [signal(step, blamed_by) or 0.0 for step in episode.steps]
        own = (n for n in range(episode.shared, len(scores)) if scores[n] < 0)
        worst = sorted(own, key=scores.__getitem__)[:max_blamed]
        steps = [
            s if n in worst else s.model_copy(update={"train": False})
            for n, s in enumerate(episode.steps)
        ]
        return episode.model_copy(update={"steps": steps})

    return list(map(narrowed, episodes))
