"""HINT-SD: distilling hints on each failure's worst steps alone."""

from typing import Annotated

from pydantic import Field

from perstep import Episode
from perstep.core import signal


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
