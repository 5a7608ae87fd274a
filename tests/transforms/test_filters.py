import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep.methods.dapo import overlong
from perstep.methods.ragen import most_varied
from perstep.methods.rstar2 import resample_on_correct, untidiness
from perstep.transforms import filters

from helpers import advantages, episode


def batch(**outcomes):
    return [episode(outcome, group=name) for name, group in outcomes.items() for outcome in group]


def names(episodes):
    return "".join(episode.group for episode in episodes)


def test_groups_of_equal_returns_are_dropped_but_a_lone_episode_is_not():
    episodes = batch(a=[1, 1], b=[0, 1], c=[1], d=[0.3, 0.1 + 0.2], e=[1, None])
    assert names(filters.informative(episodes)) == "bbc"


@pytest.mark.parametrize(("share", "kept"), [(0.25, "cc"), (0.5, "aacc"), (0.01, "cc")])
def test_the_most_varied_groups_are_kept(share, kept):
    episodes = batch(a=[0, 2], b=[5, 5], c=[0, 3], d=[0, 1], e=[9])
    assert names(most_varied(episodes, keep_groups=share)) == kept


def test_a_masked_episode_stays_in_the_baseline():
    episodes = [episode(1), episode(0, "ab", status="truncated")]
    masked = filters.mask_truncated(episodes)
    assert [[step.train for step in e.steps] for e in masked] == [[True], [False, False]]
    assert advantages(masked, "grpo", use_std=False)[0] == [0.5]
    assert episodes[1].steps[0].train


@pytest.mark.parametrize(
    ("wins", "kept"), [(0, 0), (1, 1), (2, 2), (3, 2), (5, 2), (7, 4), (16, 8), (30, 14), (31, 15)]
)
def test_quotas_of_sixteen_from_thirty_two(wins, kept):
    chosen = resample_on_correct(batch(g=[1] * wins + [0] * (32 - wins)))
    assert (len(chosen), sum(e.success for e in chosen)) == (16, kept)


@given(st.lists(st.sampled_from([0, 1, None])), st.floats(0.01, 1))
def test_resampling_keeps_two_of_each_kind(outcomes, share):
    kept = [e.outcome for e in resample_on_correct(batch(g=outcomes), keep_share=share)]
    assert all(kept.count(kind) >= min(2, outcomes.count(kind)) for kind in (0, 1))


def attempt(outcome, results, answer="<answer>4</answer>"):
    steps = [{"observation": {"role": "tool", "content": result}} for result in results]
    return perstep.Episode(steps=[*steps, {"action": answer}], outcome=outcome, group="g")


def test_the_cleanest_successes_and_the_first_failures_are_kept():
    wins = [
        attempt(1, ["ok"], "4"),
        attempt(1, ["NameError", "ok", "ok", "ok"]),
        attempt(1, [], "<answer>3</answer><answer>4</answer>"),
        attempt(1, ["ok"]),
    ]
    losses = [attempt(0, ["error"] * n) for n in (3, 2, 1, 0)]
    assert [untidiness(win) for win in wins] == [1, 0.25, 1.5, 0]
    assert resample_on_correct(wins + losses) == [wins[1], wins[3], *losses[:2]]


def test_overlong_shaping_is_linear_past_the_buffer_with_no_floor():
    def written(length):
        steps = [{"tokens": {"context": [], "action": [0] * n}} for n in (1, length - 1)]
        return perstep.Episode(steps=steps, outcome=1)

    episodes = [*map(written, (6, 8, 10, 14)), episode(1, usage={"output_tokens": 7}), episode(1)]
    shaped, counts = overlong(episodes, length_limit=10, length_buffer=4)
    assert [e.outcome for e in shaped] == [1, 0.5, 0, -1, 0.75, 1]
    assert counts == {"penalised": 4, "unmeasured": 1}
    assert all(e.success for e in shaped)
    with pytest.raises(perstep.InputError, match="more than length_limit"):
        overlong(episodes, length_limit=10)


def test_a_filter_on_a_log_says_what_it_dropped(caplog):
    assert names(perstep.assign_credit(batch(a=[1, 1], b=[0, 1]), "rstar2")) == "bb"
    assert "informative, of 4 episodes: 2 dropped" in caplog.text
