from pydantic import BaseModel

import perstep
from perstep.core import excerpt, with_action


class Review(BaseModel):
    reason: str
    better_action: str | None


@perstep.llm_judge("Was step {step} a mistake? If so give a better action, and else null.", Review)
def reviewer(review):
    """Score each step 1 or -1, and keep the better action as an edit."""
    if review.better_action is None:
        return 1
    return {"score": -1, "text": review.reason, "edit": review.better_action}


def first_fixes(episodes, *, mistakes: int = 1):
    """Prefer the reviewer's action to the policy's, at the first mistakes of each failure."""
    pairs = []
    for episode in (episode for episode in episodes if not episode.success):
        said = [(t, s, f) for t, s in enumerate(episode.steps) for f in s.feedback]
        edits = [(t, f.edit) for t, s, f in said if f.edit and f.edit != s.text]
        for t, edit in edits[:mistakes]:
            fixed, original = with_action(episode, t, edit), excerpt(episode, t, t + 1)
            pairs.append(perstep.PreferencePair(chosen=fixed, rejected=original))
    return perstep.Data(episodes, pairs=pairs)
