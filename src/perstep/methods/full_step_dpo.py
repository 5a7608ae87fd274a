"""Full-Step-DPO: step labels that are inherited from the outcome."""

from collections.abc import Iterator

from perstep import Episode, Feedback
from perstep.judges import Found


def inherited(episodes: list[Episode]) -> Iterator[Found]:
    """Label every step with how its episode ended: 1 for a success, and -1 for a failure."""
    for episode in (e for e in episodes if e.success is not None and e.status != "failed"):
        label = Feedback(source="", score=1 if episode.success else -1, kind="label")
        yield from ((step, label) for step in episode.own_steps)
