import json
from pathlib import Path

import pytest

import perstep
from perstep.core.holdout import held_out
from perstep.core.steps import calls
from perstep.formats import native

from helpers import shared

TAU = "logs/tau-bench-airline/gpt-4o-airline.json"


def chat(outcome, *steps, task="t", **keys):
    steps = [{"action": s, "observation": "ok"} if isinstance(s, str) else s for s in steps]
    messages = [{"role": "user", "content": f"do {task}"}]
    return perstep.Episode(messages=messages, steps=steps, outcome=outcome, task=task, **keys)


def rated(action, edit=None, **scores):
    feedback = [{"source": source, "score": score} for source, score in scores.items()]
    feedback[0]["edit"] = edit
    return {"action": action, "observation": "ok", "feedback": feedback}


def lines(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def export(cli):
    """Export episodes or a file, and return the rows and the summary on one line."""

    def run(log, kind, *settings):
        if isinstance(log, list):
            native.write(log, log := Path("in.jsonl"))
        flags = "".join(f" --set '{setting}'" for setting in settings)
        status, out, errors = cli(f"export {log} --as {kind} --out out.jsonl --force{flags}")
        assert status == 0, errors
        return lines(), " ".join(out.split())

    return run


def replies(rows, *columns):
    return [
        tuple(row[c][0]["content"] if isinstance(row[c], list) else row[c] for c in columns)
        for row in rows
    ]


def completions(rows):
    return [[message["content"] for message in row["completion"]] for row in rows]


def test_sft_joins_turns_until_one_is_not_to_be_learned(export):
    log = [chat(1, "a", "b", rated("c", "C", human=-1), "d", "e")]
    rows, summary = export(log, "sft")
    assert completions(rows) == [["a", "ok", "b", "ok", "C"], ["d", "ok", "e"]]
    assert [m["content"] for m in rows[1]["prompt"]] == ["do t", "a", "ok", "b", "ok", "c", "ok"]
    assert "assistant_only_loss=True" in summary
    rows, summary = export(log, "sft", "row_per_turn=true")
    assert completions(rows) == [[text] for text in "abCde"]
    assert "assistant_only_loss" not in summary


def test_sft_starts_a_row_where_the_context_or_the_tools_change(export):
    brief = [{"role": "user", "content": "in short"}]
    more = [*brief, {"role": "assistant", "content": "b"}, {"role": "user", "content": "and?"}]
    steps = [
        {"action": "b", "context": brief},
        {"action": "c", "context": more, "observation": "k"},
    ]
    armed = {"action": "e", "tools": [{"type": "function", "function": {"name": "f"}}]}
    rows, _ = export([chat(1, "a", *steps, "d", armed | {"observation": "ok"})], "sft")
    assert completions(rows) == [["a"], ["b", "and?", "c"], ["d"], ["e"]]


def test_sft_ends_a_row_before_a_template_would_drop_its_reasoning(export):
    thought = {"action": {"role": "assistant", "content": "a", "reasoning_content": "hm"}}
    result = {"observation": [{"role": "tool", "content": "r"}]}
    rows, _ = export([chat(1, thought | result, "b", "c", "d")], "sft")
    assert completions(rows) == [["a", "r", "b"], ["c", "ok", "d"]]


def test_an_sft_row_ends_at_the_last_turn_that_fits(export):
    rows, summary = export([chat(1, "a", "b", "c" * 20, "d")], "sft", "max_chars=16")
    assert completions(rows) == [["a", "ok", "b"]]
    assert "2 rows longer than max_chars" in summary


@pytest.mark.parametrize("there", ["out.jsonl", "out.test.jsonl"])
def test_no_file_is_replaced_without_force(cli, there):
    perstep.write([chat(1, "a", task=n) for n in range(20)], "in.jsonl")
    Path(there).write_text("mine")
    line = "export in.jsonl --out out.jsonl --set test_share=0.5"
    status, _, errors = cli(line)
    assert (status, there in errors, Path(there).read_text()) == (2, True, "mine")
    assert len(list(Path().glob("out*"))) == 1
    assert cli(f"{line} --force")[0] == 0
    assert len(lines() + lines("out.test.jsonl")) == 20


@pytest.mark.parametrize("kind", ["episodes", "sft"])
def test_a_private_log_gives_private_files(cli, kind):
    perstep.write([chat(1, "a", task=n) for n in range(20)], "in.jsonl")
    Path("in.jsonl").chmod(0o600)
    assert cli(f"export in.jsonl --as {kind} --out out.jsonl --set test_share=0.5")[0] == 0
    assert [path.stat().st_mode & 0o777 for path in Path().glob("out*")] == [0o600, 0o600]


def test_sft_keeps_good_turns_and_counts_the_rest(export):
    log = [
        chat(1, "a", {"action": "masked", "train": False}, rated("bad", check=-1), "b", id="x"),
        chat(1, "a", "c", parent={"episode": "x", "shared": 1}),
        chat(0, "lost"),
        chat(1, "broke", status="failed"),
        chat(None, "unknown"),
    ]
    rows, summary = export(log, "sft")
    assert replies(rows, "completion") == [("a",), ("b",), ("c",)]
    assert [m["content"] for m in rows[1]["prompt"]] == ["do t", "a", "ok", "masked", "bad", "ok"]
    assert set(rows[0]) == {"prompt", "completion"}
    for reason in (
        "steps with train",
        "turns that are wrong",
        "steps copied",
        "episodes that broke",
    ):
        assert f"1 {reason}" in summary


def test_a_person_outranks_labels_then_judges_then_the_outcome(export):
    won = chat(1, rated("a", human=-1, label=1), rated("b", label=1, check=-1), "after a label")
    lost = chat(0, rated("c", check=1), rated("d", check=1, other=-1), rated("e", human=0, check=1))
    fine = chat(1, rated("f", check=0), rated("g", check=-1, human=1))
    fine.steps[0].feedback += [perstep.Feedback(source="user", score=-1, target="observation")]
    fine.steps[0].feedback += [perstep.Feedback(source="value", score=-1, kind="value")]
    rows, _ = export([won, lost, fine], "kto")
    expected = {"a": False, "b": True, "c": True, "d": False, "f": True, "g": True}
    assert dict(replies(rows, "completion", "label")) == expected


def test_a_whole_episode_is_marked_wrong_only_with_a_warning(export):
    log = [chat(1, "a"), chat(0, "b", "c")]
    rows, summary = export(log, "kto")
    assert [row["label"] for row in rows] == [True, False, False]
    assert "Every step of an unsuccessful episode was marked wrong" in summary
    assert len(export(log, "kto", "unrated=skip")[0]) == 1
    rows, summary = export([*log, chat(0, "d", rated("e", check=-1))], "kto")
    assert replies(rows, "completion", "label") == [("a", True), ("e", False)]
    assert "Every step" not in summary


def test_demonstrations_need_no_outcome(export):
    rows, summary = export([chat(None, "a", rated("b", human=-1))], "sft")
    assert replies(rows, "completion") == [("a",)]
    assert "taken as good" in summary


def test_a_signal_can_rate_the_steps(export):
    log = [chat(None, {"action": "a", "advantage": 0.7}, {"action": "b", "advantage": 0.2})]
    rows, _ = export(log, "kto", "signal=advantage", "threshold=0.5")
    assert [row["label"] for row in rows] == [True, False]


def test_trials_pair_where_the_agent_forks(export):
    def call(id_, arguments):
        made = [{"id": id_, "function": {"name": "f", "arguments": arguments}}]
        seen = [{"role": "tool", "tool_call_id": id_, "content": "r"}]
        return {"action": {"role": "assistant", "tool_calls": made}, "observation": seen}

    log = [
        chat(1, call("1", '{"a": 1, "b": 2}'), "right"),
        chat(0, call("2", '{"b":2,"a":1}'), "wrong"),
        chat(0, call("3", '{"a": 1, "b": 2}'), "wrong"),
        chat(None, call("4", '{"a": 1, "b": 2}'), "unscored"),
        chat(1, {"action": "hi", "observation": "yes"}, "x", task="user forks"),
        chat(0, {"action": "hi", "observation": "no"}, "y", task="user forks"),
        chat(1, "one way", task="tie"),
        chat(1, "another", task="tie"),
        chat(1, rated("lucky", human=-1), task="rated"),
        chat(0, rated("sound", human=1), task="rated"),
    ]
    rows, _ = export(log, "dpo")
    assert replies(rows, "chosen", "rejected") == [("right", "wrong"), ("sound", "lucky")]


def test_a_correction_pairs_unless_it_is_overruled_or_empty(export):
    steps = [
        rated("a", "better", human=None),
        rated("b", "overruled", check=-1, human=1),
        rated("c", "c", check=-1),
        rated("d", " ", check=-1),
        rated("e", "fixed", check=-1, human=-1),
    ]
    rows, summary = export([chat(0, *steps)], "dpo")
    assert replies(rows, "chosen", "rejected") == [("better", "a"), ("fixed", "e")]
    assert "1 rows with an empty reply" in summary
    rows, _ = export([chat(0, *steps)], "sft")
    assert completions(rows) == [["better"], ["b"], ["fixed"]]


def test_a_long_pair_is_dropped_whole_and_counted(export):
    log = [
        chat(0, rated("x" * 20, "abc", human=-1)),
        chat(0, rated("y", "abc", human=-1), task="u"),
    ]
    rows, summary = export(log, "dpo", "max_chars=16")
    assert replies(rows, "chosen", "rejected") == [("abc", "y")]
    assert "1 rows longer than max_chars" in summary


def test_the_pieces_of_a_turn_are_one_message(export):
    pieces = [rated("one", label=1), rated("two", "2", label=-1), {"action": "three"}]
    log = [chat(0, *[piece | {"observation": None, "continues": True} for piece in pieces])]
    rows, _ = export(log, "dpo")
    assert replies(rows, "prompt", "chosen", "rejected") == [("do t", "one\n\n2", "one\n\ntwo")]
    assert replies(export(log, "kto")[0], "completion", "label") == [("one\n\ntwo", False)]
    expected = {"prompt": "do t", "completions": ["one", "two"], "labels": [True, False]}
    assert export(log, "stepwise")[0] == [expected]


def test_stepwise_shows_what_the_agent_saw_and_invents_no_label(export):
    (row,), _ = export([chat(0, "a", rated("b", check=-1), "c")], "stepwise")
    assert row["completions"] == ["assistant: a\n\nuser: ok\n\nassistant: b"]
    assert row["labels"] == [False]


def test_a_steps_own_context_is_its_prompt_and_images_are_counted(export):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    brief = [{"role": "user", "content": [{"type": "text", "text": "in short"}]}]
    steps = {"action": "a", "context": brief}, {"action": "b", "context": image}
    rows, summary = export([chat(1, *steps)], "sft")
    assert replies(rows, "prompt", "completion") == [("in short", "a")]
    assert "1 rows with an image" in summary


@pytest.mark.parametrize("kind", ["sft", "dpo", "kto", "stepwise"])
def test_neither_the_reference_nor_feedback_reaches_a_prompt(export, kind):
    log = [chat(1, rated("a", "GOLD", human=-1), "b", reference="GOLD", meta={"x": "GOLD"})]
    log[0].steps[0].feedback[0].text = "GOLD"
    assert "GOLD" not in str([row["prompt"] for row in export(log, kind)[0]])


def test_tau_bench_pairs_a_wrong_call_with_the_references(export):
    rows, summary = export(shared(TAU), "dpo")
    gold = [a for e in perstep.read(shared(TAU)) for a in e.reference["actions"]]
    assert len(rows) >= 35
    assert "judge=none" in summary
    for row in rows:
        (chosen,), (rejected,) = (
            calls(perstep.Step(action=row[c][0])) for c in ("chosen", "rejected")
        )
        assert chosen.name == rejected.name
        assert chosen.arguments != rejected.arguments
        assert {"name": chosen.name, "arguments": chosen.arguments} in gold
    assert len(export(shared(TAU), "dpo", "state_changing=book_*")[0]) < len(rows)


def test_processbench_converts_directly(export):
    source = json.loads(shared("step-labels/processbench/gsm8k.json").read_text())
    rows, _ = export(shared("step-labels/processbench/gsm8k.json"), "stepwise")
    for row, record in zip(rows, source, strict=True):
        count = record["label"] + 1 or len(record["steps"])
        assert (row["prompt"], row["completions"]) == (record["problem"], record["steps"][:count])
        assert row["labels"] == [index != record["label"] for index in range(count)]


def test_prm800k_pairs_its_rated_alternatives(export):
    (file,) = shared("step-labels/prm800k-sample").glob("*.jsonl")
    steps = [step for record in lines(file) for step in record["label"]["steps"]]
    ratings = {c["text"]: c["rating"] for step in steps for c in step["completions"] or ()}
    rows, _ = export(file, "dpo")
    assert len(rows) > 5
    for sides in replies(rows, "chosen", "rejected"):
        chosen, rejected = ({r for t, r in ratings.items() if s.endswith(t)} for s in sides)
        assert -1 in rejected
        assert chosen <= {1}


def test_the_split_is_by_task_and_stable(export):
    log = [chat(1, "a", task=f"{n}@example.com") for n in range(200) for _ in range(2)]
    train = {row["task"] for row in export(log, "episodes", "test_share=0.25")[0]}
    test = {row["task"] for row in lines("out.test.jsonl")}
    assert (train & test, len(train | test)) == (set(), 200)
    assert 35 <= len(test) <= 65
    export(log[:99:-1], "sft", "test_share=0.25")
    later = {row["prompt"][0]["content"].removeprefix("do ") for row in lines("out.test.jsonl")}
    assert later == test & {episode.task for episode in log[100:]}
    assert len(export(log, "episodes", "test_share=0.25", "redact=email")[0]) == 2 * len(train)
    assert [held_out(e, 0.25) for e in log] != [held_out(e, 0.25, seed=1) for e in log]


def test_redaction_is_counted_even_at_zero(export):
    rows, summary = export(
        [chat(1, "ann@example.com, id 77")], "sft", r'redact=["email", "\\d+", "ip"]'
    )
    assert replies(rows, "completion") == [("[email-1], id [redacted-1]",)]
    assert "1 matches of email" in summary
    assert "0 matches of ip" in summary


def test_schemas_that_the_log_lacks_are_added(export):
    own = {"type": "function", "function": {"name": "f", "description": "the log's"}}
    Path("tools.json").write_text(json.dumps([{"name": n, "input_schema": {}} for n in "fg"]))
    (row,), _ = export([chat(1, "a", tools=[own])], "sft", "tools=tools.json")
    first, second = json.loads(row["tools"])
    assert (first, second["function"]["name"]) == (own, "g")


def test_episodes_come_back_as_they_were(export):
    export(shared(TAU), "episodes")
    assert perstep.read("out.jsonl") == perstep.read(shared(TAU))


def test_with_no_file_there_is_only_a_summary(cli):
    assert "2 episodes" in cli("export log.jsonl")[1]
    assert [path.name for path in Path().iterdir()] == ["log.jsonl"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--as sft --out out.jsonl", "Dropped: 4 steps with no action"),
        ("--as dpo --out out.jsonl", "1 unsuccessful episodes with no correction"),
        ("--as dop", "Did you mean 'dpo'"),
        ("--out ./log.jsonl", "is an input"),
        ("--out out.parquet", "JSON Lines"),
        ("--out out.jsonl --set test_share=0.5", "split"),
        ("--set judge=reference --set state_chainging=a", "Did you mean 'state_changing'"),
        ("--as kto --set signal=nope", "unknown signal"),
        ("--set tools=log.jsonl", "log.jsonl: not a JSON list of tool schemas"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(cli, line, cause):
    status, _, errors = cli(f"export log.jsonl {line}")
    assert status == 2
    assert cause in errors
    assert [path.name for path in Path().iterdir()] == ["log.jsonl"]


def test_a_judge_with_no_neutral_score_or_no_score_at_all_is_named(cli, tmp_path):
    said = [{"source": "confidence", "score": -0.1}, {"source": "lost"}]
    episode = {"messages": [{"role": "user", "content": "Hi"}], "outcome": 1}
    episode["steps"] = [{"action": "a", "observation": "b", "feedback": said}] * 2
    (tmp_path / "judged.jsonl").write_text(json.dumps(episode))
    status, _, errors = cli("export judged.jsonl --as kto")
    assert (status, "confidence scores every step below" in errors) == (2, True)
    assert cli("export judged.jsonl --as kto --set threshold=-1")[0] == 0
    assert "lost gave no step" in cli("export judged.jsonl --as kto --set signal=lost")[2]
