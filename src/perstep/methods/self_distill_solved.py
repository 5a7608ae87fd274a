"""SDPO: a teacher that is shown an attempt which succeeded."""

from collections.abc import Iterator

from perstep import Episode, Feedback
from perstep.core import groups, notes
from perstep.judges import Found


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
