import json
import subprocess
import sys
from pathlib import Path

import pytest

import perstep
from perstep.evaluate.change import Shift
from perstep.evaluate.compare import Comparison
from perstep.evaluate.report import Report

from helpers import ROOT, episode, shared


def save(name, tasks):
    log = [episode(won, task=task) for task, outcomes in tasks.items() for won in outcomes]
    perstep.write(log, name)


def figures(cli, line):
    status, out, _ = cli(f"eval {line} --json")
    assert status == 0
    return json.loads(out, parse_constant=pytest.fail)


def test_tau_bench_gives_the_known_figures(cli):
    log = shared("logs/tau-bench-airline/gpt-4o-airline.json")
    result = figures(cli, log)
    assert [result[key] for key in ("episodes", "tasks", "success")] == [160, 40, 69 / 160]
    assert result["pass_hat_k"] == pytest.approx({"1": 0.43125, "2": 0.2625, "3": 0.2, "4": 0.175})
    assert result["pass_at_k"]["4"] == pytest.approx(0.775)
    assert [result[key] for key in ("steps", "tool_calls", "tasks_sometimes")] == [1897, 876, 24]
    out = cli(f"eval {log}")[1]
    assert all(text in out for text in ("43.1%", "77.5%", "17.5%", "book_reservation"))
    assert max(map(len, out.splitlines())) <= 80


def test_intercode_is_solved_at_the_turn_that_its_authors_record(cli):
    log = shared("logs/intercode/ic_sql_multiturn_gpt-4_10_turns.json")
    ends = [task["summary"] for task in json.loads(log.read_text()).values()]
    turns = [end["max_reward_idx"] + 1 for end in ends if end["max_reward"] == 1]
    fields = {"records": "*", "prompt": "query", "outcome": "summary.max_reward"}
    fields |= {"action": "turn_history.actions", "reward": "turn_history.rewards"}
    result = figures(cli, f"{log} " + " ".join(f"--set fields.{k}={v}" for k, v in fields.items()))
    assert result["success"] == result["recall"] == 297 / 400
    assert result["mrr"] == pytest.approx(sum(1 / turn for turn in turns) / 400)
    assert result["success_by_turn"]["5"] == sum(turn <= 5 for turn in turns) / 400


def test_a_task_that_has_no_id_is_listed_with_its_first_words(cli):
    opening = [{"role": "system", "content": "Add."}, {"role": "user", "content": "Two\nand two?"}]
    for name, won in (("a.jsonl", 1), ("b.jsonl", 0)):
        tasks = "task-0123456789ab", "named"
        perstep.write([episode(won, task=task, messages=opening) for task in tasks], name)
    assert "task-0123456789ab  Two and two?" in cli("eval a.jsonl b.jsonl")[1]
    assert figures(cli, "a.jsonl b.jsonl")["requests"] == {"task-0123456789ab": "Two and two?"}


def test_two_logs_are_paired_by_task(cli):
    save("a.jsonl", {"same": [1, 0], "fell": [1, 1], "rose": [0, 0], "gone": [1], "lost": [1]})
    save("b.jsonl", {"new": [0], "rose": [1, 0, 0, 0], "fell": [0], "same": [0, 1], "lost": [None]})
    result = figures(cli, "a.jsonl b.jsonl")
    assert (result["tasks"], result["difference"], result["regression"]) == (3, -0.25, True)
    assert result["regressed"] == [
        {"task": "fell", "before": [2, 2], "after": [0, 1], "change": -1}
    ]
    assert [change["task"] for change in result["improved"]] == ["rose"]
    assert (result["only_before"], result["only_after"]) == (["gone", "lost"], ["new"])
    assert (result["crashed"], result["missing"]) == (["lost"], ["gone"])
    assert (result["before"]["episodes"], result["after"]["unscored"]) == (8, 1)
    out = cli("eval a.jsonl b.jsonl")[1]
    assert all(text in out for text in ("-25.0 points", "2/2 to 0/1  fell", "such as gone"))


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("good.jsonl bad.jsonl --fail-on-regression", 1),
        ("good.jsonl bad.jsonl --fail-on-regression --json", 1),
        ("good.jsonl bad.jsonl --fail-on-regression --set tolerance=0.3", 0),
        ("good.jsonl bad.jsonl", 0),
        ("bad.jsonl good.jsonl --fail-on-regression", 0),
        ("good.jsonl good.jsonl --fail-on-regression", 0),
        ("good.jsonl flaky.jsonl --fail-on-regression", 0),
    ],
)
def test_only_a_sure_regression_fails(cli, line, status):
    for name, losses in {"good": 0, "flaky": 1, "bad": 12}.items():
        save(f"{name}.jsonl", {task: [int(task >= losses)] for task in range(40)})
    assert cli(f"eval {line}")[0] == status


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("log.jsonl --fail-on-regression", "needs two logs"),
        ("log.jsonl other.jsonl", "no scored task in common"),
        ("log.jsonl --set tolerence=1", "Did you mean 'tolerance'"),
        ("log.jsonl --plot log.jsonl", "ends in .png"),
        ("empty.jsonl", "holds no episodes"),
        ("- -", "only one of the logs"),
    ],
)
def test_bad_input_is_named(cli, line, cause):
    save("other.jsonl", {"a": [1]})
    Path("empty.jsonl").touch()
    status, _, errors = cli(f"eval {line}")
    assert status == 2
    assert cause in errors


def test_where_success_is_not_defined_returns_are_shown_and_compared(cli, caplog):
    for name, reward in {"good": 0.25, "bad": 0.125}.items():
        quarters = [reward] * 3 + [0]
        log = [episode(reward, "ssss", quarters, task=n, rewards_only=True) for n in range(19)]
        perstep.write([*log, episode(1, task=19, rewards_only=True)], f"{name}.jsonl")
    alone = figures(cli, "good.jsonl")
    assert [alone[key] for key in ("success", "mean_return", "scored", "mrr")] == [
        None,
        1,
        20,
        None,
    ]
    out = cli("eval good.jsonl --plot a.svg")[1]
    assert out.index("mean 1.000") < out.index("not defined")
    assert "Mean return" in Path("a.svg").read_text()
    both = figures(cli, "good.jsonl bad.jsonl")
    assert (both["measure"], both["success_after"], both["return_after"]) == ("return", None, 0.525)
    status, out, errors = cli("eval good.jsonl bad.jsonl --fail-on-regression")
    assert all(text in out for text in ("1.000 to 0.525", "-0.475", "1.000 to 0.500  0"))
    assert (status, "not read" in errors + caplog.text) == (1, False)
    assert cli("eval good.jsonl bad.jsonl --fail-on-regression --set tolerance=2")[0] == 0
    assert "below 1" in cli("eval log.jsonl log.jsonl --set tolerance=2")[2]


def test_a_tasks_name_is_shown_as_text(cli):
    save("a.jsonl", {"[red]\x1b[2J": [1]})
    save("b.jsonl", {"[red]\x1b[2J": [0]})
    assert r"[red]\x1b[2J" in cli("eval a.jsonl b.jsonl")[1]


def test_the_summary_shows_signals_and_logs_with_no_outcome(cli):
    steps = [[{"sure": (t + i) / 12, "right": t > 3} for t in range(8)] for i in range(4)]
    perstep.write([perstep.Episode(steps=s) for s in steps], "a.jsonl")
    out = cli("eval a.jsonl --set confidence=sure --set metric=sure --set truth=right")[1]
    assert all(text in out for text in ("no episode has an outcome", "InfoECE", "sure with right"))


def test_the_figure_is_written_or_its_library_named(cli, monkeypatch):
    assert cli("eval log.jsonl log.jsonl --plot a.svg")[0] == 0
    assert "<svg" in Path("a.svg").read_text()
    Path("a.svg").write_text("mine")
    assert (cli("eval log.jsonl --plot a.svg")[0], Path("a.svg").read_text()) == (2, "mine")
    assert cli("eval log.jsonl --plot a.svg --force")[0] == 0
    assert "<svg" in Path("a.svg").read_text()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in cli("eval log.jsonl --plot b.png")[2]


@pytest.mark.parametrize("line", ["eval log.jsonl", "export log.jsonl"])
def test_nothing_heavy_is_imported(cli, line):
    command = [sys.executable, "-X", "importtime", "-m", "perstep", *line.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {row.rpartition("|")[2].strip() for row in imports.splitlines()}
    assert loaded & {"numpy", "torch", "scipy", "matplotlib", "pyarrow"} == {"numpy"}


def test_the_page_shows_real_output_and_names_every_key(cli):
    page = (ROOT / "docs" / "evaluation.md").read_text()
    reference = (ROOT / "docs" / "reference" / "commands.md").read_text()
    keys = {*Report.model_fields, *Comparison.model_fields, *Shift.model_fields}
    assert [
        key for key in keys if f"`{key.removesuffix('_interval')}`" not in page + reference
    ] == []
    assert cli(f"eval {shared('logs/tau-bench-airline/gpt-4o-airline.json')}")[1] in page
