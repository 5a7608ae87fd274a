import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given
from hypothesis import strategies as st

from perstep.api.logs import credit
from perstep.credit import Batch, discount
from perstep.credit.graph import state_values

from helpers import advantages, episode, near


def test_values_solve_the_graph():
    # From a: one win, one loss. From s: twice to a, once back to s, once a loss.
    batch = Batch([episode(1, "sa"), episode(0, "ssa"), episode(0, "s")])
    values = state_values(batch, batch.state, discount(batch.reward, 0.9, batch), 0.9, smoothing=0)
    start = (2 * 0.9 * 0.5) / (4 - 0.9)
    assert values == pytest.approx([start, 0.5, start, start, 0.5, start])


def test_a_good_step_in_a_lost_episode_gets_credit():
    log = [episode(1, "sa")] * 30 + [episode(0, "sa")] * 10 + [episode(0, "s")] * 40
    assert advantages(log, "graph")[30] == pytest.approx([0.375, -0.75], abs=1e-3)


def test_smoothing_draws_a_recurring_state_towards_the_one_before_if_there_are_circles():
    # V(a) = (2 + V(s)) / 3 and V(s) = (2 V(a) + V(s)) / 5, so V(a) = 0.8.
    batch = Batch([episode(1, "sa")] * 2 + [episode(0, "ss"), episode(0, "s")])
    values = state_values(batch, batch.state, discount(batch.reward, 1, batch), 1, smoothing=1)
    assert values == pytest.approx([0.4, 0.8, 0.4, 0.8, 0.4, 0.4, 0.4])


def test_one_action_in_one_state_gets_one_credit_whatever_its_luck():
    tries = [("jump", 1), ("jump", 1), ("jump", 0), ("walk", 0)]
    log = [{"task": "t", "outcome": o, "steps": [{"state": 0, "action": a}]} for a, o in tries]
    assert advantages(log, "graph") == near([[1 / 6], [1 / 6], [1 / 6], [-1 / 2]])


def test_groups_meet_only_when_shared():
    log = [episode(1, "s", group="a"), episode(0, "s", group="b")]
    assert advantages(log, "graph") == [[0], [0]]
    assert advantages(log, "graph", share=True) == near([[0.5], [-0.5]])


@pytest.mark.parametrize("gamma", [1, 0.7])
def test_equal_episodes_get_exactly_nothing(gamma):
    log = [episode(0.35, "sabc", [0.1, -0.3, 0.7, 0])] * 3
    assert advantages(log, "graph", gamma=gamma) == [[0] * 4] * 3


def apart(number, length, one_start):
    return ["start" if one_start and t == 0 else f"{number}/{t}" for t in range(length)]


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(1, 6)), min_size=2), st.booleans())
def test_with_no_recurring_state_it_is_the_group_baseline_at_every_step(ends, one_start):
    log = [episode(o, apart(i, n, one_start), [-0.1] * n) for i, (o, n) in enumerate(ends)]
    assert advantages(log, "graph") == near(advantages(log, "grpo", use_std=False))


@given(
    st.lists(st.lists(st.integers(-3, 3), min_size=4, max_size=4), min_size=2, max_size=6),
    st.sampled_from([1, 0.5]),
    st.booleans(),
)
def test_with_no_recurring_state_a_step_is_not_credited_for_earlier_rewards(rewards, gamma, one):
    log = [episode(0, apart(i, 4, one), row) for i, row in enumerate(rewards)]
    to_go = np.array(rewards) @ np.tril(gamma ** np.abs(np.subtract.outer(range(4), range(4))))
    assert advantages(log, "graph", gamma=gamma) == near(to_go - to_go.mean(0))


def test_it_looks_through_states_seen_once_and_stops_at_one_that_is_known():
    known = [episode(1, "k")] * 15 + [episode(0, "k")] * 4
    unlucky, _ = advantages([episode(0, "sxyk"), episode(0, "s"), *known], "graph")[:2]
    assert unlucky[:3] == pytest.approx([unlucky[0]] * 3)
    assert unlucky[0] > 0.25  # the way to k, which is worth 0.75
    assert unlucky[3] == pytest.approx(-0.75, abs=0.01)


def test_an_observation_that_hides_a_mistake_does_not_erase_its_credit():
    log = [
        {"task": "t", "outcome": won, "steps": [{"observation": "Next."}, {}]}
        for won in (1, 1, 0, 0)
    ]
    assert advantages(log, "graph")[0][0] == pytest.approx(0.25)
    assert advantages(log, "graph", trust=1)[0][0] == 0


def test_the_share_of_compared_steps_is_reported_and_a_low_one_warned_of(caplog):
    assert credit([episode(1, "sab"), episode(0, "sac")], "graph", {})[1]["compared"] == 4 / 6
    assert not caplog.records
    assert credit([episode(1, "sab"), episode(0, "sxy")], "graph", {})[1]["compared"] == 2 / 6
    assert "states do not recur" in caplog.text


def test_it_tracks_exact_advantages_better_than_grpo_and_gigpo():
    lake, rng = FrozenLakeEnv(map_name="4x4", success_rate=0.8), np.random.default_rng(0)
    policy = np.array([0.1, 0.4, 0.4, 0.1])
    q = np.zeros((16, 4))
    for _ in range(300):
        v = q @ policy
        q = np.array(
            [
                [sum(p * (r + v[n] * (not end)) for p, n, r, end in lake.P[s][a]) for a in range(4)]
                for s in range(16)
            ]
        )
    log, exact = [], []
    for number in range(1600):
        state, states, ended = lake.reset(seed=number)[0], [], False
        while not ended:
            states.append(state)
            exact.append(q[state, action := rng.choice(4, p=policy)] - v[state])
            state, reward, ended, *_ = lake.step(action)
        log.append(episode(reward, states, group=str(number // 16)))
    fit = {
        m: np.corrcoef(np.concatenate(advantages(log, m)), exact)[0, 1]
        for m in ("graph", "grpo", "gigpo")
    }
    assert fit["graph"] > 1.5 * max(fit["grpo"], fit["gigpo"]), fit


def test_credit_does_not_pile_up_on_the_way_to_a_shared_observation():
    def seen(name):
        return [{"observation": "Same." if t == 8 else f"{name}{t}"} for t in range(10)]

    log = [{"task": "t", "outcome": won, "steps": seen(won)} for won in (1, 0)]
    assert advantages(log, "graph")[0] == pytest.approx([0.25] * 9 + [0.5])
