import json
import re
from pathlib import Path

import pytest

import perstep
from perstep.cli.audit_log import audit_log

from calling import call, gold, run, talk
from helpers import ROOT


@pytest.fixture
def shop(cli):
    wanted = [gold("pay", n=1)]
    log = [
        run(talk("Hi"), call("pay", n=2), wanted=wanted, id="a", task="t"),
        run(talk("Hi"), call("pay", n=1), wanted=wanted, id="b", task="t", outcome=1),
        run(talk("I guarantee it"), wanted=wanted, id="c", task="t"),
    ]
    for episode, labels in zip(log, ([1, -1], [1, 1], [-1]), strict=True):
        for step, score in zip(episode.steps, labels, strict=True):
            step.feedback.append(perstep.Feedback(source="label", kind="label", score=score))
    perstep.write(log, "shop.jsonl")
    page = (ROOT / "docs" / "blame.md").read_text()
    Path("mine.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    return cli


def test_judging_again_replaces_the_feedback(shop):
    judges = "--judge reference --judge mine.py:promises"
    assert shop(f"judge shop.jsonl {judges} --out once.jsonl")[0] == 0
    assert shop(f"judge once.jsonl {judges} --out twice.jsonl")[0] == 0
    twice = perstep.read("twice.jsonl")
    assert twice == perstep.read("once.jsonl")
    assert [entry.source for entry in twice[0].steps[1].feedback] == ["label", "reference"]
    assert [entry.source for entry in twice[2].steps[0].feedback] == ["label", "promises"]


def test_blame_counts_steps_from_0_in_json_and_from_1_for_people(shop):
    report = json.loads(shop("blame shop.jsonl --json")[1])
    assert report["causes"] == {"wrong argument": 1, "omitted action": 1}
    first = [report["failures"][0][key] for key in ("id", "task", "step", "evidence", "judge")]
    assert first == ["a", "t", 1, "n: expected 1, found 2", "reference"]
    text = shop("blame shop.jsonl")[1]
    assert "a, step 2 of 2: wrong argument (symptom, by reference)" in text
    assert "Assumed to change state: pay." in text
    assert "Assumed" not in shop("blame shop.jsonl --set state_changing=pay,ship")[1]


def test_a_chosen_judge_comes_before_the_rules(shop):
    report = json.loads(shop("blame shop.jsonl --judge mine.py:promises --json")[1])
    assert [entry["judge"] for entry in report["failures"]] == ["reference", "promises"]


def test_a_misspelt_tool_is_pointed_out(shop):
    assert "Did you mean 'pay'?" in shop("blame shop.jsonl --set state_changing=pays")[2]


def test_a_log_without_outcomes_lists_suspects_and_its_text_stays_text(cli):
    failed = call("pay", "Error: \x1b[2J[bold]declined")
    perstep.write([run(failed, outcome=None), run(talk("Hi"), outcome=None)], "raw.jsonl")
    report = json.loads(cli("blame raw.jsonl --json")[1])
    assert (report["failures"], report["unscored"], len(report["suspects"])) == ([], 2, 1)
    text = cli("blame raw.jsonl")[1]
    assert "2 episodes have no outcome. Something looks wrong in 1." in text
    assert r"\x1b[2J[bold]declined" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("judge shop.jsonl --out ./shop.jsonl", "never changed"),
        ("judge 's*.jsonl' --out shop.jsonl", "never changed"),
        ("judge shop.jsonl --judge loop", "Did you mean 'loops'"),
        ("blame shop.jsonl --judge lable", "Did you mean 'label'"),
        ("blame shop.jsonl --set state_change=pay", "Did you mean 'state_changing'"),
        ("judge shop.jsonl --set repeats=1", "setting repeats"),
        ("judge shop.jsonl --judge bad.py:divides", "ZeroDivisionError"),
        ("blame shop.jsonl --judge bad.py:errors", "two judges are named errors"),
    ],
)
def test_bad_input_is_one_message(shop, line, message):
    Path("bad.py").write_text("divides = errors = lambda episodes: 1 / 0")
    status, _, error = shop(line)
    assert (status, message in error) == (2, True), error


def test_audit_scores_everything_by_default(shop, capsys):
    audit_log("shop.jsonl", [], [], {"gamma": 0.5}, as_json=True)
    results = json.loads(capsys.readouterr().out)["results"]
    names = "reference trials errors loops graph grpo gigpo random first last position length"
    assert [result["name"] for result in results] == names.split()
    assert results[0]["first_error_accuracy"] == 0.5
    audit_log("shop.jsonl", ["mine.py:promises"], [], {}, as_json=False)
    assert re.search(r"mine.py:promises +0.50 ", capsys.readouterr().out)
