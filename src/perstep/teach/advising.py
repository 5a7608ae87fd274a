"""Doing a step again with advice in view, and learning from that as if there had been none."""

from perstep.core.comments import comment, warn_of_silence
from perstep.core.decisions import decisions
from perstep.core.episode import Episode, Step
from perstep.core.steps import Names
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts
from perstep.teach.pairing import Taught
from perstep.transforms.lessons import excerpt, played


def advice(draft: Step, words: str = "") -> str:
    """Return what a model is told when it is to do a step again."""
    told = f"A reviewer says:\n{words}\n\n" if words else ""
    return f"Your draft of the next action:\n{draft.text}\n\n{told}Give a better action instead."


def unprompted(branch: Episode, parent: Episode, by: str, steps: int | None = None) -> Episode:
    """Return an advised branch's own steps as a lesson, under the prompt that its parent had."""
    made = excerpt(branch, by, start := branch.shared, steps and start + steps)
    made.steps[start].context = parent.steps[start].context
    return made


def second_tries(episodes: list[Episode], rollouts: Rollouts, *, comments: Names = ()) -> Taught:
    """Play each criticised episode again, in its group, with the critique in view. Agent-RRM."""
    warn_of_silence(episodes, comments)
    heard = [(e, comment([*decisions(e)][-1], comments)) for e in played(episodes)]
    points = [
        Branch(episode, 0, advice=f"A review of your last try:\n{words}\n\nTry again.")
        for episode, words in heard
        if words
    ]
    return episodes + rollouts.branch(points, "again", keep=False), {"tries": len(points)}
