import json
import re
from pathlib import Path

import pytest

import perstep
from perstep.api import judging
from perstep.audit.labels import without_labels
from perstep.cli.audit_log import audit_log
from perstep.core.registry import JUDGES

from calling import call, gold, run, talk
from helpers import ROOT
from manual import shown
from scripted_judge import sensible
from servers import FakeServer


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
    Path("mine.py").write_text(shown("extending", "python", "def promises"))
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
    assert report["causes"] == {"wrong argument": 1, "marked by label": 1}
    first = [report["failures"][0][key] for key in ("id", "task", "step", "evidence", "judge")]
    assert first == ["a", "t", 1, "n: expected 1, found 2", "label"]
    text = shop("blame shop.jsonl")[1]
    assert "a, step 2 of 2: wrong argument (cause, by label)" in text
    assert "Assumed to change state: pay." in text
    assert "Assumed" not in shop("blame shop.jsonl --set state_changing=pay,ship")[1]


def test_blame_groups_the_causes_by_any_key(cli):
    log = [
        run(call("pay", n=2), wanted=[gold("pay", n=1)], team="red"),
        run(talk("Hi"), team="red"),
        run(talk("Hi"), outcome=1, team="blue"),
        run(talk("Hi"), wanted=[gold("pay")]),
    ]
    perstep.write(log, "teams.jsonl")
    groups = json.loads(cli("blame teams.jsonl --by team --json")[1])["by"]
    assert [(g["value"], g["episodes"], g["causes"], g["guesses"]) for g in groups] == [
        ("red", 2, {"wrong argument": 1, "last step": 1}, 1),
        (None, 1, {"omitted action": 1}, 0),
        ("blue", 1, {}, 0),
    ]
    text = cli("blame teams.jsonl --by team")[1]
    assert re.search(r"red +2 +2 +1 +wrong argument 1, last step 1", text)
    assert "Did you mean 'team'" in cli("blame teams.jsonl --by taem")[2]


def test_a_chosen_judge_comes_before_the_labels_and_the_rules(shop):
    report = json.loads(shop("blame shop.jsonl --judge mine.py:promises --json")[1])
    assert [entry["judge"] for entry in report["failures"]] == ["label", "promises"]


def test_a_misspelt_tool_is_pointed_out(shop):
    assert "Did you mean 'pay'?" in shop("blame shop.jsonl --set state_changing=pays")[2]


def test_a_log_without_outcomes_lists_suspects_and_its_text_stays_text(cli):
    failed = call("pay", "Error: \x1b[2J[bold]declined")
    perstep.write([run(failed, outcome=None), run(talk("Hi"), outcome=None)], "raw.jsonl")
    report = json.loads(cli("blame raw.jsonl --json")[1])
    assert (report["failures"], report["unscored"], len(report["suspects"])) == ([], 2, 1)
    text = cli("blame raw.jsonl")[1]
    assert (
        "2 episodes have no outcome. Nothing is plainly wrong, but there are weak signs in 1."
        in text
    )
    assert "tool error (a guess, by errors)" in text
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
        ("judge shop.jsonl --judge hindsight", "hindsight needs a --model"),
        ("judge shop.jsonl --judge rubric --set criteria=no.txt", "cannot read no.txt"),
        ("judge shop.jsonl --judge rubric --set judge_sees=all", "'reference' or 'outcome'"),
        ("judge shop.jsonl --max-cost -1", "setting max_cost"),
        ("judge shop.jsonl --dry-run", "give one as --model"),
        ("judge shop.jsonl --judge grpo", "unknown judge"),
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
    names = "reference trials checks errors loops graph grpo gigpo random first last position"
    assert [result["name"] for result in results] == [*names.split(), "length"]
    assert results[0]["first_error_accuracy"] == 0.5
    audit_log("shop.jsonl", ["mine.py:promises"], [], {}, as_json=False)
    assert re.search(r"mine.py:promises +0.50 ", capsys.readouterr().out)


@pytest.fixture
def served(cli, tmp_path, monkeypatch):
    """A labelled log in which the slip comes before the rules' symptom, and a judge's server."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    wanted = [gold("pay", n=1)]
    log = [
        run(talk("Hi"), talk("oops"), call("pay", n=2), wanted=wanted, id="a"),
        run(talk("oops"), wanted=wanted, id="b"),
        run(talk("Hello"), call("pay", n=3), wanted=wanted, id="c"),
        run(call("pay", n=1), wanted=wanted, id="d", outcome=1),
    ]
    for step in (step for episode in log for step in episode.steps):
        score = -1 if step.text == "oops" else 1
        step.feedback.append(perstep.Feedback(source="label", kind="label", score=score))
    perstep.write(log, "slips.jsonl")
    with FakeServer(lambda body: sensible(body["messages"][-1]["content"])) as server:
        yield server


def test_blame_goes_from_the_symptom_to_its_cause_and_groups_causes(cli, served):
    report = json.loads(cli(f"blame slips.jsonl --model {served.url} --json")[1])
    assert (report["unsuccessful"], report["causes"]) == (
        3,
        {"careless slips": 2, "wrong argument": 1},
    )
    first = [report["failures"][0][key] for key in ("step", "shows", "symptom", "judge")]
    assert first == [1, "cause", "wrong argument, at step 3", "root_cause"]
    assert "n: expected 1, found 2" in str(served.requests)
    assert len(served.requests) == 1 + 3 + 1  # the trial, the failures, the grouping
    assert "It showed as: wrong argument" in cli(f"blame slips.jsonl --model {served.url}")[1]


def test_a_filter_changes_no_answer_and_spares_the_model_the_other_episodes(cli, served):
    log = [
        run(call("pay", n=1), id="won", task="t", outcome=1),
        run(call("pay", n=2), id="lost", task="t"),
        run(talk("oops"), id="other", task="u"),
    ]
    perstep.write(log, "trials.jsonl")
    whole = json.loads(cli("blame trials.jsonl --json")[1])["failures"][0]
    part = json.loads(cli(f"blame trials.jsonl --json --where id=lost --model {served.url}")[1])
    assert whole["judge"] == "trials"
    assert (part["episodes"], part["failures"]) == (1, [whole | {"index": 0}])
    assert "oops" not in str(served.requests)


def test_the_model_outranks_your_rating_only_if_its_judge_is_named(cli, served):
    episode = run(talk("Hi"), talk("oops"), outcome=1)
    for rated in (episode, episode.steps[0]):
        rated.feedback.append(perstep.Feedback(source="human", kind="label", score=-1))
    perstep.write([episode], "rated.jsonl")
    for named, step in [("", 0), ("--judge root_cause", 1)]:
        report = json.loads(cli(f"blame rated.jsonl --json --model {served.url} {named}")[1])
        assert report["failures"][0]["step"] == step


def test_the_policy_of_a_replay_is_not_asked_for_causes(cli, served):
    served.reply = "down"
    policy = f"--env frozen-lake --model {served.url}"
    assert cli(f"run {policy} --tasks 4 --out lake.jsonl")[0] == 0
    _, out, err = cli(f"blame lake.jsonl {policy} --set replays=4")
    assert "Not tested" in out
    assert "root_cause" not in err


def test_a_replay_tests_the_step_that_the_whole_log_blames(cli, served):
    lake = ROOT / "examples" / "lake.jsonl"
    served.reply, only = "down", "--where id=bd055f/u20/1/0 --json"
    line = f"blame {lake} {only} --env frozen-lake --model {served.url} --set replays=4"
    [found] = json.loads(cli(line)[1])["failures"]
    assert (found["step"], found["cause"], found["judge"]) == (0, "different choice", "replay")


def test_a_model_that_cannot_answer_leaves_blame_to_the_rules(cli, served):
    served.reply = "I like trains."
    _, out, err = cli(f"blame slips.jsonl --model {served.url} --json")
    assert "did not find the plain mistake" in err
    assert err.count("warning:") == 1
    assert (out, len(served.requests)) == (cli("blame slips.jsonl --json")[1], 2)


def test_audit_counts_a_lost_verdict_as_missing(cli, served):
    answer = served.reply
    served.reply = lambda body: "Hm." if "Hello" in str(body) else answer(body)
    results = json.loads(cli(f"audit slips.jsonl --model {served.url} --json")[1])["results"]
    [ours] = [result for result in results if result["name"] == "hindsight"]
    figures = ("auc", "first_error_accuracy", "clean_accuracy", "missing_steps")
    assert [ours[key] for key in figures] == [1, 1, 0.5, 2]


def test_stored_verdicts_serve_again_without_the_model(cli, served):
    out = cli(f"judge slips.jsonl --model {served.url} --out judged.jsonl")[1]
    assert re.search(r"hindsight +7 +0 +2 +2 of 4", out)
    report = json.loads(cli("blame judged.jsonl --judge hindsight --json")[1])
    assert [entry["step"] for entry in report["failures"]] == [1, 0, 1]
    assert re.search(r"hindsight +1.00 ", cli("audit judged.jsonl")[1])


@pytest.mark.parametrize("command", ["judge --out new.jsonl", "blame", "audit"])
def test_a_dry_run_sends_and_writes_nothing(cli, served, command):
    status, out, err = cli(f"{command} slips.jsonl --model {served.url} --dry-run")
    assert (status, out, served.requests, Path("new.jsonl").exists()) == (0, "", [], False)
    assert re.search(r"would take.* [34] calls", err)


def test_the_rubric_in_the_docs_grades_a_log(cli, served):
    page = (ROOT / "docs" / "judges.md").read_text()
    Path("rubric.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    log = perstep.read("slips.jsonl")
    log = judging.judge_log(log, "rubric", model=served.url, criteria="rubric.toml")
    assert [episode.feedback[0].score for episode in log] == [-1, -1, 1, 1]


def test_actions_are_split_before_they_are_judged(cli):
    log = judging.judge_log([run(talk("One.\n\nTwo."))], "loops", split_at="paragraph")
    assert [step.continues for step in log[0].steps] == [False, True]


@pytest.mark.parametrize("command", ["credit", "audit"])
def test_a_recipe_that_only_judges_gives_no_advantages(shop, command):
    status, _, errors = shop(f"{command} shop.jsonl --method spark-labels")
    assert (status, "--judge spark-labels" in errors) == (2, True)


def test_the_help_lists_every_judge(cli):
    assert JUDGES.keys() <= set(re.findall(r"\w+", cli("judge --help")[1]))


OWN = """
def label(episodes):
    return ((step, 1) for episode in episodes for step in episode.steps)

def unsure(episodes):
    return ((step, float("nan")) for episode in episodes for step in episode.steps)
"""


def test_no_judge_may_pass_for_a_person(shop):
    Path("own.py").write_text(OWN)
    assert "would replace people's ratings" in shop("judge shop.jsonl --judge own.py:label")[2]


def test_no_score_from_a_users_judge_is_missing_and_blame_says_so(cli):
    Path("own.py").write_text(OWN)
    [failure] = json.loads(cli("blame log.jsonl --judge own.py:unsure --json")[1])["failures"]
    assert "unsure could not score 2 of its steps" in failure["why"]


def test_a_recipes_judge_is_read_under_its_source(shop):
    Path("r.toml").write_text('stages = [{judge = "reference", source = "mine"}]')
    results = json.loads(shop("audit shop.jsonl --judge r.toml --json")[1])["results"]
    assert results[0]["nonzero_steps"] == 1


def test_a_recipe_that_trains_a_reward_model_lends_its_judges(cli, served):
    status, out, _ = cli(f"judge log.jsonl --judge consensus-filtered --model {served.url}")
    assert (status, "consensus" in out) == (1, True)  # the log has no answers to judge by


def test_a_judge_that_cannot_run_again_is_read_from_the_log(shop):
    both = "--judge reference --judge step_count --judge consensus"
    assert shop(f"judge shop.jsonl {both} --set sources=reference,step_count --out c.jsonl")[0] == 0
    results = json.loads(shop("audit c.jsonl --judge consensus --json")[1])["results"]
    assert results[0]["kind"] == "source"


def test_ratings_that_a_judge_passed_on_earn_it_nothing_in_an_audit(shop, served):
    assert shop(f"judge shop.jsonl --judge stand_in --model {served.url} --out s.jsonl")[0] == 0
    [result, *_] = json.loads(shop("audit s.jsonl --judge stand_in --json")[1])["results"]
    assert (result["auc"], result["missing_steps"]) == (None, 5)
    blind = without_labels(perstep.read("s.jsonl"), ["label"])
    assert not any(step.feedback for episode in blind for step in episode.steps)
