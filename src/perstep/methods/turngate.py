"""TurnGate: labels up to the turn at which a dialogue turns harmful."""

from perstep import Episode
from perstep.core import LABELS, Metrics, Names, listed, played, rating
from perstep.transforms import with_label


def up_to_closure(
    episodes: list[Episode], *, labels: Names = LABELS
) -> tuple[list[Episode], Metrics]:
    """End each dialogue at its first turn that is rated below 0, and call all before it harmless.

    Our reading of TurnGate. A dialogue with no such turn is harmless throughout.
    """
    made, source = [], listed(labels)[0]
    for episode in played(episodes):
        harmful = (n for n, step in enumerate(episode.steps) if (rating(step, labels) or 0) < 0)
        closure = next(harmful, len(episode.steps))
        safe = [with_label(step, source, 1.0) for step in episode.steps[:closure]]
        steps = safe + episode.steps[closure : closure + 1]
        if len(steps) > episode.shared:
            made.append(episode.model_copy(update={"steps": steps}))
    return made, {"harmful": sum((rating(e.steps[-1], labels) or 0) < 0 for e in made)}
