import runpy

import pytest

import perstep
from perstep.api import judging
from perstep.judges.blame import answer, blame

from calling import call, gold, run, talk
from helpers import ROOT, shared

AIRLINE_WRITES = "book_reservation,cancel_reservation,send_certificate,update_reservation_*"
BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "blame.py"))


def test_each_failure_gets_one_answer():
    stumble = call("find", "Error: no name"), call("find", name="x")
    log = [
        run(call("cancel"), wanted=[], outcome=1),
        run(*stumble, call("pay", n=2), call("cancel"), wanted=[gold("pay", n=1)]),
        run(*stumble, wanted=[gold("pay", n=1)]),
        run(*stumble),
        run(*stumble, status="truncated"),
        run(*[call("find")] * 3, status="truncated"),
        run(talk("Hello")),
        run(),
        run(call("cancel"), wanted=[], status="failed", outcome=None),
        run(call("cancel"), wanted=[], outcome=None),
    ]
    assert [(a.index, a.step, a.cause, a.shows) for a in blame(log)] == [
        (1, 2, "wrong argument", "symptom"),
        (2, None, "omitted action", "symptom"),
        (3, 0, "recovered error", "symptom"),
        (4, None, "hit a limit", "symptom"),
        (5, 1, "loop", "symptom"),
        (6, None, "cannot tell", None),
        (7, None, "cannot tell", None),
        (8, None, "broken run", None),
    ]
    assert not any(step.feedback for episode in log for step in episode.steps)


def test_labels_are_used_only_if_asked_and_then_come_first():
    label = {"source": "label", "kind": "label", "score": -1, "target": "observation"}
    log = [run(talk("Which?", "The old one.") | {"feedback": [label]}, call("cancel"), wanted=[])]
    assert blame(log)[0].step == 1
    [found] = judging.blame(log, ["label"], {}).failures
    assert (found.step, found.cause, found.shows) == (0, "user's turn", "cause")
    assert found.evidence == "The old one."


def test_a_stated_cause_comes_before_a_worse_symptom_and_values_are_no_verdicts():
    entries = [
        {"score": -9, "kind": "value"},
        {"score": -5},
        {"score": -1, "meta": {"cause": "misread", "shows": "cause"}},
    ]
    episode = run(*({"feedback": [entry | {"source": "mine"}]} for entry in entries))
    assert answer(0, episode, ["mine"]).cause == "misread"
    episode.steps.pop()
    assert answer(0, episode, ["mine"]).step == 1


@pytest.fixture(scope="module")
def airline():
    return perstep.read(shared("logs/tau-bench-airline/gpt-4o-airline.json"))


def test_the_reference_explains_the_airline_failures_and_spares_the_successes(airline):
    told = judging.judge(airline, ["reference"], {"state_changing": AIRLINE_WRITES}).episodes
    fired = [episode.success for episode in told if judging.scores(episode, "reference")]
    assert fired.count(False) >= 85
    assert fired.count(True) <= 3
    assert judging.judge(airline, ["reference"], {}).episodes == told


def test_the_reference_judge_never_reads_the_outcome_to_compare_calls(airline):
    hidden = [episode.model_copy(update={"outcome": None, "success": None}) for episode in airline]
    seen, blind = (judging.judge(log, ["reference"], {}).episodes for log in (airline, hidden))
    assert [(e.steps, e.feedback) for e in seen] == [(e.steps, e.feedback) for e in blind]


def test_applying_every_edit_leaves_no_wrong_argument(airline):
    def wrong(episodes):
        judged = judging.judge(episodes, ["reference"], {}).episodes
        pairs = [(step, entry) for e in judged for step in e.steps for entry in step.feedback]
        return judged, [pair for pair in pairs if pair[1].meta["cause"] == "wrong argument"]

    judged, found = wrong(airline)
    assert len(found) > 30
    for step, entry in found:
        step.action = entry.edit
    assert wrong(judged)[1] == []


def test_trials_alone_mostly_blame_the_step_that_the_reference_does(airline):
    bare = [episode.model_copy(update={"reference": None}) for episode in airline]
    pairs = [
        (a, b) for a, b in zip(blame(airline), blame(bare), strict=True) if b.judge == "trials"
    ]
    assert len(pairs) >= 45
    assert sum(a.step == b.step for a, b in pairs) >= 0.9 * len(pairs)


def test_the_same_rules_hold_on_tau2():
    logs = sorted(shared("logs/tau2-bench").glob("*.json"))
    telecom, airline = map(perstep.read, logs)
    assert BENCHMARK["objections"](telecom, "reference") == {"failures": 4, "successes": 0}
    assert BENCHMARK["objections"](airline, "reference") == {"failures": 21, "successes": 1}


def test_the_documented_share_of_root_causes():
    counts = BENCHMARK["root_causes"](shared("step-labels/agentrx-tau-retail"))
    stated = "{root_cause} of {runs}".format_map(counts)
    assert f"root cause in {stated}" in (ROOT / "docs" / "benchmarks.md").read_text()
