"""A policy and a reward model that teach each other. Mutual-Taught."""

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.protocols import Metrics
from perstep.core.steps import signal
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts
from perstep.teach.grading import extremes
from perstep.teach.pairing import actions_of
from perstep.transforms.lessons import addressed, excerpt, played, preferred

JUDGE, POLICY, REWARD = "reward_model", "policy", "reward"


def best_over_worst(episodes: list[Episode]) -> list[Episode]:
    """For the policy, pair each task's episodes that the reward model scores highest and lowest."""
    if {signal(episode, JUDGE) for episode in played(episodes)} - {None} == {0}:
        raise InputError(
            "the reward model is untrained, and scores everything 0. Train one with --method "
            "ranking, and start from it: --set reward.model=RUN"
        )
    pairs = (_pair(*both, "best_over_worst", POLICY) for both in extremes(episodes, JUDGE))
    return episodes + [side for pair in pairs for side in pair]


def after_over_before(episodes: list[Episode], rollouts: Rollouts) -> tuple[list[Episode], Metrics]:
    """For the reward model, play each episode's task again, and prefer the updated policy's."""
    before = played(episodes)
    after = rollouts.branch([Branch(episode, 0) for episode in before], "after", keep=False)
    pairs, unchanged = list[Episode](), 0
    for new, old in zip(after, before, strict=True):
        if actions_of(new) == actions_of(old):
            unchanged += 1
        elif played([new]):
            pairs += _pair(new, old, "after_over_before", REWARD)
    return episodes + after + pairs, {"unchanged": unchanged}


def _pair(chosen: Episode, rejected: Episode, by: str, learner: str) -> list[Episode]:
    pair = preferred(excerpt(chosen, by), excerpt(rejected, by))
    return [addressed(side, learner) for side in pair]
