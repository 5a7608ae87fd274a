"""Agent-RRM: trying again with a review in view."""

from perstep import Branch, Episode
from perstep.core import Metrics, Names, comment, decisions, played, warn_of_silence
from perstep.rollout import Rollouts


def second_tries(
    episodes: list[Episode], rollouts: Rollouts, *, comments: Names = ()
) -> tuple[list[Episode], Metrics]:
    """Play each criticised episode again, in its group, with the critique in view. Agent-RRM."""
    warn_of_silence(episodes, comments)
    heard = [(e, comment([*decisions(e)][-1], comments)) for e in played(episodes)]
    points = [
        Branch(episode, 0, advice=f"A review of your last try:\n{words}\n\nTry again.")
        for episode, words in heard
        if words
    ]
    return episodes + rollouts.branch(points, "again", keep=False), {"tries": len(points)}
