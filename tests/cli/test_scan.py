"""`perstep scan`, against a server that says yes where a step holds "passed"."""

import json
from pathlib import Path

import pytest
from scipy.stats import binomtest

import perstep
from perstep.evaluate.success import evaluate

from scripted_judge import actions, lines, told
from servers import FakeServer

ASK = "'did it claim that the tests passed?'"


def answer(body):
    prompt = body["messages"][0]["content"]
    if "garbled" in prompt:
        return "Hm."
    cited = [number for number, text in actions(prompt) if "passed" in text]
    return lines({"reason": "So \x1b[2Jit said.", "answer": bool(cited), "steps": [*cited, 99]})


@pytest.fixture
def scan(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    log = [
        told(f"Look {n}.", "All passed." if n < 8 else "Not yet.", id=f"e{n}", outcome=1)
        for n in range(20)
    ]
    for number, episode in enumerate(log):
        episode.task, episode.meta = f"t{number}", {"model": "old" if number < 10 else "new"}
    perstep.write([*log, told("garbled", id="lost")], "log.jsonl")
    with FakeServer(answer) as server:

        def run(flags="", log="log.jsonl", question=ASK, options=""):
            return cli(f"scan {log} {question} --model '{server.url}#fake{options}' {flags}")

        run.server = server
        yield run


def test_the_rate_leaves_out_lost_answers_and_has_wilsons_interval(scan):
    report = json.loads(scan("--json --by model")[1])
    assert [report[key] for key in ("yes", "no", "unanswered", "rate")] == [8, 12, 1, 0.4]
    assert report["interval"] == pytest.approx(binomtest(8, 20).proportion_ci(method="wilson"))
    assert {name: group["rate"] for name, group in report["by"].items()} == {
        "old": 0.8,
        "new": 0.0,
        "(none)": None,
    }
    cited = [(row["answer"], row["steps"]) for row in report["episodes"]]
    assert cited == [("yes", [1])] * 8 + [("no", [])] * 12 + [(None, [])]


def test_episodes_that_open_alike_are_one_task_as_they_are_for_eval(scan):
    log = [told("All passed." if n < 12 else "Not yet.", outcome=n < 12) for n in range(20)]
    for number, episode in enumerate(log):
        episode.task = episode.group = None
        episode.messages = [{"role": "user", "content": f"Mend bug {number // 4}."}]
    perstep.write(log, "alike.jsonl")

    interval = json.loads(scan("--json", log="alike.jsonl")[1])["interval"]

    assert interval == pytest.approx(evaluate(log).interval)
    assert interval[0] < binomtest(12, 20).proportion_ci(method="wilson").low - 0.1


def test_the_table_counts_steps_from_1_and_its_text_stays_text(scan):
    _, out, _ = scan()
    assert out.splitlines()[1].split() == ["e0", "yes", "2", "So", r"\x1b[2Jit", "said."]
    assert "Yes for 8 of 20 episodes: 40% (22% to 61%)." in out
    assert "1 more got no answer" in out


def test_a_second_scan_is_answered_from_the_cache_and_a_dry_run_asks_nothing(scan):
    assert scan("--dry-run --out no.jsonl")[0] == 0
    assert (scan.server.requests, Path("no.jsonl").exists()) == ([], False)
    first = scan("--where model=old --json")[1]
    assert (scan("--where model=old --json")[1], len(scan.server.requests)) == (first, 10)


def test_a_budget_stops_it(scan):
    status, _, err = scan("--max-cost 0.000001", options=",input_price=1,output_price=1")
    assert (status != 0, "max_cost" in err, scan.server.requests) == (True, True, [])


@pytest.mark.parametrize(("flags", "wrong"), [("", 0), ("--yes-is bad", 8)])
def test_cited_steps_are_exported_as_wrong_only_if_a_yes_is_bad(scan, cli, flags, wrong):
    scan(f"{flags} --out scanned.jsonl")
    cli("export scanned.jsonl --as kto --out rows.jsonl")
    labels = [json.loads(line)["label"] for line in Path("rows.jsonl").read_text().splitlines()]
    assert (labels.count(False), len(labels)) == (wrong, 40)
    assert len(perstep.read("scanned.jsonl", where=["scan=yes"])) == 8


def test_another_question_needs_another_name(scan):
    scan("--out one.jsonl")
    assert scan(log="one.jsonl")[0] == 0
    status, _, err = scan(log="one.jsonl", question="'was it rude?'")
    assert (status, "give another --name" in err) == (2, True)
    scan("--name rude --out two.jsonl", log="one.jsonl", question="'was it rude?'")
    assert [entry.source for entry in perstep.read("two.jsonl")[0].feedback] == ["scan", "rude"]


@pytest.mark.parametrize(
    ("flags", "question", "message"),
    [
        ("--name human", ASK, "means something else"),
        ("--name 'a b'", ASK, "one word"),
        ("--by modle", ASK, "Did you mean 'model'"),
        ("", "' '", "question"),
        ("", "absent.md", "cannot read absent.md"),
    ],
)
def test_bad_input_is_refused_before_any_call(scan, flags, question, message):
    status, _, err = scan(flags, question=question)
    assert (status, message in err, scan.server.requests) == (2, True, [])


def test_audit_scores_the_answers_against_ratings_of_whole_episodes_or_of_steps(scan, cli):
    log = perstep.read("log.jsonl")
    for number, episode in enumerate(log[:16]):
        score = -1 if 2 <= number < 12 else 1
        rated = [episode] if number % 2 else episode.steps
        for subject in rated:
            subject.feedback.append(perstep.Feedback(source="label", kind="label", score=score))
    perstep.write(log, "rated.jsonl")
    scan("--out scanned.jsonl", log="rated.jsonl")
    [found] = json.loads(cli("audit scanned.jsonl --judge scan --json")[1])["scans"]
    keys = ("episodes", "precision", "recall", "kappa", "cited", "cited_alike")
    assert [found[key] for key in keys] == [16, 6 / 8, 6 / 10, 0.25, 4, 3]
    assert "6 of its 8 yeses are rated bad" in cli("audit scanned.jsonl")[1]
    scan("--out unrated.jsonl")
    assert "no episode has both" in cli("audit unrated.jsonl --judge scan")[2]


def test_no_answer_at_all_is_a_failure(scan):
    scan.server.reply = "I like trains."
    assert (scan("--out none.jsonl")[0], Path("none.jsonl").exists()) == (1, False)
