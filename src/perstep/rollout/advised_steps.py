"""Doing a step again with advice in view, and learning from that as if there had been none."""

from perstep.core.episode import Episode, Step
from perstep.core.excerpts import excerpt


def advice(draft: Step, words: str = "") -> str:
    """Return what a model is told when it is to do a step again."""
    told = f"A reviewer says:\n{words}\n\n" if words else ""
    return f"Your draft of the next action:\n{draft.text}\n\n{told}Give a better action instead."


def unprompted(branch: Episode, parent: Episode, steps: int | None = None) -> Episode:
    """Return an advised branch's own steps as an excerpt, under the prompt that its parent had."""
    made = excerpt(branch, start := branch.shared, steps and start + steps)
    made.steps[start].context = parent.steps[start].context
    return made
