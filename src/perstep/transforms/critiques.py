"""Feedback as a target: the policy learns to write it, and then to act on it."""

from perstep.core.comments import commented_steps, correction
from perstep.core.data import Data, SFTExample
from perstep.core.episode import Episode, Step
from perstep.core.excerpts import derived
from perstep.core.protocols import Metrics
from perstep.core.steps import Names

CRITICISE = "Review your last reply. Say what is wrong with it."
REVISE = "Now write that reply again, with this put right."


def critiques(episodes: list[Episode], *, comments: Names = ()) -> tuple[Data, Metrics]:
    """Imitate each comment as the answer to a request for a review, and then any correction.

    Feedback modelling in RLTF, and critique-and-revise tuning. The reply itself is only context.
    """
    made, revised = [], 0
    for decision, text in commented_steps(episodes, comments):
        reply = Step(action=decision.reply(), observation=CRITICISE, train=False)
        steps = [reply, Step(action=text)]
        if edit := correction(decision):
            steps = [reply, Step(action=text, observation=REVISE), Step(action=edit)]
            revised += 1
        example = derived(decision.episode, steps, decision.prompt, decision.tools)
        made.append(SFTExample(example))
    return Data(episodes, made), {"revised": revised}
