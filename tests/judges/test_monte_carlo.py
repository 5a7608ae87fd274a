from functools import cache, partial

import pytest
from players import rollouts_in, roots

from perstep.envs.frozen_lake import FrozenLake
from perstep.judges.feedback import add_feedback
from perstep.judges.rollouts import value
from perstep.rollout.groups import Branch

from games import Coins, ForkedCoins
from helpers import Repeater


def valued(episodes, rollouts, count):
    judge = partial(value, rollouts=rollouts, value_rollouts=count)
    return add_feedback(episodes, judge, "value")[0]


def estimates(episode):
    return [on.feedback[-1] for on in (episode, *episode.steps)]


def test_values_are_the_exact_ones_of_a_random_player():
    rollouts = rollouts_in(ForkedCoins)
    with rollouts.snapshots():
        episodes = valued(roots(rollouts, 1, 2), rollouts, 200)
    for episode in episodes:
        exact = [0.15 + 0.25, 0.1 + 0.25, 0.05 + 0.5 * (episode.steps[1].reward > 0), 0]
        for estimate, truth in zip(estimates(episode), exact, strict=True):
            error = estimate.meta.get("standard_error", 0)
            assert error < 0.05
            assert (estimate.kind, estimate.score) == ("value", pytest.approx(truth, abs=3 * error))


def test_values_on_a_slippery_lake_average_over_its_slips():
    """The policy never varies, so only fresh chance can give values between 0 and 1."""
    make = partial(FrozenLake, size=3, holes=0, slippery=True)
    rollouts = rollouts_in(make, Repeater("down"), max_steps=5)
    lake = make()

    @cache
    def exact(tile, left):
        moves = lake.lake.P[tile][1] if left else ()
        return sum(p * (r if ended else exact(to, left - 1)) for p, to, r, ended in moves)

    def start_value(episode):
        lake.reset(seed=episode.seed, options={})
        exact.cache_clear()
        return exact(int(episode.steps[0].state), 5)

    with rollouts.snapshots():
        best = max(roots(rollouts, 12), key=start_value)
        [episode] = valued([best], rollouts, 150)
    assert 0.15 < start_value(episode) < 0.85
    truth = [exact(int(step.state), 5 - taken) for taken, step in enumerate(episode.steps)]
    assert [e.score for e in estimates(episode)] == pytest.approx([*truth, 0], abs=0.11)


def test_a_state_that_branches_share_is_valued_once_and_an_open_end_is_valued():
    rollouts = rollouts_in(Coins)
    [root] = roots(rollouts)
    branches = rollouts.branch([Branch(root, 2), Branch(root, 1, steps=1)], "b")
    root, late, paused = valued([root, *branches], rollouts, 2)
    assert rollouts.spent["episodes"] == 3 + 2 * (3 + 1)
    assert estimates(late) == estimates(root)
    assert [e.meta["rollouts"] for e in estimates(paused)] == [2, 2, 2]


def test_a_state_whose_rollouts_all_fail_gets_no_value():
    [root] = roots(rollouts_in(Coins))
    broken = rollouts_in(lambda: 1 / 0)
    [episode] = valued([root], broken, 2)
    assert [len(on.feedback) for on in (episode, *episode.steps)] == [0, 0, 0, 1]
    assert broken.spent["failed"] == 6
