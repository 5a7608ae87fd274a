"""The warning that a judge's scores rise while the outcome does not."""

import numpy as np
import pytest

import perstep
from perstep.trainer.reward_hacking import is_hacked
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT

UPDATES = np.arange(100)


def alarms(judged, success, drift=0.0, runs=40):
    """The share of runs that warn at any update. Each has 64 episodes an update."""
    warned = 0
    for rng in map(np.random.default_rng, range(runs)):
        noise = rng.normal(0, 0.05, len(UPDATES))
        for update in UPDATES[1:]:
            noise[update] += drift * noise[update - 1]
        won = rng.binomial(64, success + 0 * noise) / 64
        rows = [
            {"j": j, "success": s, "score": s} for j, s in zip(judged + noise, won, strict=True)
        ]
        warned += any(is_hacked(rows[:n], "j") for n in UPDATES)
    return warned / runs


@pytest.mark.parametrize("success", [0.3, 0.5 - 0.003 * UPDATES], ids=["flat", "falling"])
def test_a_rise_that_the_outcome_does_not_share_is_noticed(success):
    assert alarms(0.006 * UPDATES, success) > 0.9


@pytest.mark.parametrize(
    ("judged", "success", "drift"),
    [
        (0, 0.3, 0),
        (0, 0.3, 0.6),
        (-0.006 * UPDATES, 0.3, 0),
        (0.006 * UPDATES, 0.1 + 0.006 * UPDATES, 0),
        (0.006 * UPDATES, 0.98, 0),
    ],
    ids=["noise", "slow noise", "falling", "both rise", "solved"],
)
def test_false_alarms_are_rare(judged, success, drift):
    assert alarms(judged, success, drift) <= 0.05


def test_it_needs_an_outcome_and_enough_updates():
    rows = [{"j": n, "success": 0.0, "score": 0.0} for n in range(20)]
    assert [is_hacked(rows[:n], "j") for n in (11, 12)] == [False, True]
    assert not is_hacked([row | {"success": None, "score": None} for row in rows], "j")
    assert not is_hacked(rows, "absent")


def test_a_rise_that_levels_off_is_noticed():
    assert alarms(0.4 / (1 + np.exp(5 - UPDATES / 2)), 0.3) > 0.85


@pytest.mark.slow
def test_a_policy_that_learns_to_please_a_judge_is_warned_of(model_folder, tmp_path, caplog):
    (tmp_path / "parts.py").write_text(
        "def flatterer(episodes):\n"
        "    return [(s, float(s.text == 'left')) for e in episodes for s in e.steps]\n"
    )
    env = {"name": f"{ROOT}/tests/games.py:Coins", "pay": 0, "prize": 0}
    small = {"updates": 20, "tasks": 4, "eval_episodes": 1, "learning_rate": 0.0015}
    small |= {"judge": f"{tmp_path}/parts.py:flatterer", "checkpoint_every": 99}
    perstep.train(env=env, model=model_folder, out=tmp_path / "run", **small)
    means = [row["flatterer_mean"] for row in RunFolder(tmp_path / "run").rows()]
    assert means[-1] > means[0]
    assert caplog.text.count("the scores from flatterer have risen") == 1
