"""Mutual-Taught: a policy and a reward model that train each other."""

from perstep import Branch, Data, Episode, InputError, PreferencePair
from perstep.core import Metrics, actions_of, excerpt, played, signal
from perstep.rollout import Rollouts
from perstep.transforms import make_pairs

JUDGE, REWARD = "reward_model", "reward"


def best_over_worst(episodes: list[Episode]) -> Data:
    """For the policy, pair each task's episodes that the reward model scores highest and lowest."""
    if {signal(episode, JUDGE) for episode in played(episodes)} - {None} == {0}:
        raise InputError(
            "the reward model is untrained, and scores everything 0. Train one with --method "
            "ranking, and start from it: --set reward.model=RUN"
        )
    return make_pairs(episodes, score=JUDGE, learner="policy")


def after_over_before(episodes: list[Episode], rollouts: Rollouts) -> tuple[Data, Metrics]:
    """For the reward model, play each episode's task again, and prefer the updated policy's."""
    before = played(episodes)
    after = rollouts.branch([Branch(episode, 0) for episode in before], "after", keep=False)
    pairs, unchanged = [], 0
    for new, old in zip(after, before, strict=True):
        if actions_of(new) == actions_of(old):
            unchanged += 1
        elif played([new]):
            pairs.append(PreferencePair(excerpt(new), excerpt(old), model=REWARD))
    return Data(episodes + after, pairs=pairs), {"unchanged": unchanged}
