import json
import random

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import perstep
from perstep.core.steps import signal


def labelled(good, text="step", **scores):
    given = [{"source": "label", "score": 1 if good else -1, "kind": "label"}] * (good is not None)
    given += [{"source": name, "score": score} for name, score in scores.items()]
    return {"action": text, "feedback": given}


def planted(count, seed, rule=True):
    """A step is bad if it says "guess". Without the rule, each task has a label of its own."""
    rng, episodes = random.Random(seed), []
    for task in range(count):
        words, luck = rng.choices(["check", "fetch", "guess"], k=3), rng.random() < 0.5
        steps = [labelled(w != "guess" if rule else luck, f"I {w} t{seed}x{task}") for w in words]
        episodes += [perstep.Episode(task=f"{seed}/{task}", steps=steps)] * (1 if rule else 3)
    return episodes


def column(episodes, source):
    return [signal(step, source) for episode in episodes for step in episode.steps]


def auc(episodes, source):
    return roc_auc_score(np.array(column(episodes, "label")) > 0, column(episodes, source))


@pytest.fixture
def examples(tmp_path):
    perstep.write(planted(60, seed=0), tmp_path / "rated.jsonl")
    return tmp_path / "rated.jsonl"


def test_the_forest_learns_a_rule_for_new_tasks(examples):
    judged = perstep.judge(planted(30, seed=1), "forest", examples=examples)
    assert np.array_equal(np.sign(column(judged, "forest")), column(judged, "label"))


def test_no_step_is_scored_by_a_fit_that_saw_its_task():
    assert 0.3 < auc(perstep.judge(planted(80, seed=0, rule=False), "forest"), "forest") < 0.65


def test_an_unfinished_episode_is_scored_from_its_past_alone(examples):
    [whole] = planted(1, seed=2)
    start = whole.model_copy(update={"steps": whole.steps[:2], "status": "open"})
    judged = perstep.judge([start], "forest", examples=examples)
    blind = perstep.judge([whole], "forest", examples=examples, in_hindsight=False)
    assert column(judged, "forest") == column(blind, "forest")[:2]


def noisy(count, slope=0.02, shift=-2):
    rng = np.random.default_rng(0)
    x = rng.normal(100, 100, count)
    good = rng.random(count) < expit(slope * x + shift)
    steps = [labelled(bool(y), raw=float(score)) for score, y in zip(x, good, strict=True)]
    return [perstep.Episode(task=i, steps=[step]) for i, step in enumerate(steps)], x


def test_the_forest_reads_other_judges():
    episodes, _ = noisy(300)
    assert auc(perstep.judge(episodes, "forest", inputs="raw"), "forest") > 0.75
    with pytest.raises(perstep.InputError, match="no labelled step has the input 'rwa'"):
        perstep.judge(episodes, "forest", inputs="rwa")


def test_calibration_recovers_the_true_probability_and_leaves_a_gap_a_gap(caplog):
    episodes, x = noisy(3000)
    unscored = perstep.Episode(task="new", steps=[{"action": "a"}])
    *scores, gap = column(
        perstep.judge([*episodes, unscored], "calibrated", calibrate="raw"), "calibrated"
    )
    assert np.abs((np.array(scores) + 1) / 2 - expit(0.02 * x - 2)).max() < 0.04
    assert gap is None
    assert "no score to 1 steps" in caplog.text


@pytest.mark.parametrize(
    ("episodes", "cause"),
    [([{"steps": [{"action": "a"}]}], "Rate some in"), (planted(3, seed=0), "too few labels")],
)
def test_too_little_to_fit_on_is_refused(episodes, cause):
    with pytest.raises(perstep.InputError, match=cause):
        perstep.judge(episodes, "forest")


def test_an_audit_of_the_examples_themselves_is_fair(cli, tmp_path):
    perstep.write(planted(80, seed=0, rule=False), tmp_path / "rated.jsonl")
    status, out, _ = cli("audit rated.jsonl --judge forest --set examples=rated.jsonl --json")
    assert status == 0
    assert json.loads(out)["results"][0]["auc"] < 0.65


@pytest.mark.parametrize(("choose", "wanted"), [("unsure", ["a", "e"]), ("convincing", ["d", "f"])])
def test_the_steps_to_label(choose, wanted):
    def episode(outcome, *steps):
        return {"outcome": outcome, "steps": [labelled(y, text, rm=x) for text, x, y in steps]}

    episodes = [
        episode(1, ("rated", 0.0, True), ("a", 0.1, None), ("b", -0.15, None)),
        episode(1, ("a", 0.1, None)),
        episode(0, ("c", 0.9, None), ("d", 0.8, None)),
        episode(0, ("e", 0.3, None), ("f", -0.5, None)),
        episode(0, ("g", -0.9, None)),
    ]
    judged = perstep.judge(episodes, "to_label", scored_by="rm", choose=choose, max_marked=2)
    steps = [step for episode in judged for step in episode.steps]
    assert [s.text for s in steps if s.feedback[-1].source == "to_label"] == wanted
