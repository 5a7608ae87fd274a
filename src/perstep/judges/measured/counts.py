"""The judge of steps that a task did not need."""

import math
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode, Feedback
from perstep.core.steps import token_count
from perstep.judges.finding import FAULT, Found, finding
from perstep.judges.gaps import steps_of, unscored


def step_count(
    episodes: list[Episode], *, max_step_tokens: Annotated[int, Field(ge=1)] | None = None
) -> Iterator[Found]:
    """-1 for each step beyond the length of the group's shortest success, and 0 for the others.

    Our reading of Step Pruner. An episode with a step longer than `max_step_tokens` is left out,
    so that merging steps does not pay.
    """

    def is_merged(episode: Episode) -> bool:
        return any((token_count(s) or 0) > (max_step_tokens or math.inf) for s in episode.steps)

    counted = [episode for episode in episodes if not is_merged(episode)]
    fewest: dict[str | None, float] = {}
    for episode in counted:
        if episode.success and episode.status != "failed" and episode.group is not None:
            fewest[episode.group] = min(len(episode.steps), fewest.get(episode.group, math.inf))
    for episode in counted:
        enough = fewest.get(episode.group, math.inf)
        why = f"Another episode of this task succeeded in {enough} steps."
        for place, step in enumerate(episode.steps):
            needed = Feedback(source="step_count", score=0.0)
            yield step, needed if place < enough else finding(FAULT, "surplus step", why, "")
    merged = steps_of(filter(is_merged, episodes))
    yield from unscored(merged, "step_count", "their episodes have a step over max_step_tokens")
