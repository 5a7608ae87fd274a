import json

import pytest

import perstep
from perstep.formats.maps.paths import ABSENT, find
from perstep.formats.plain_keys import PLAIN_KEYS

from helpers import ROOT

CHAT = [{"role": role, "content": role} for role in ("user", "assistant", "user", "assistant")]


@pytest.fixture
def read(tmp_path):
    def reading(*records, **fields):
        (tmp_path / "log").write_text("\n".join(map(json.dumps, records)))
        return perstep.read(tmp_path / "log", fields=fields)

    return reading


def labels(episode):
    return [[(f.score, f.target[0]) for f in step.feedback] for step in episode.steps]


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("a.*.b", [1, None]),
        ("a.-1.c", 2.0),
        ("x.y", "dotted"),
        ("text.k.0", 5),
        ("TEXT.k", [5]),
        ("no|null|a.0.b", 1),
        ("{a.0.b}/{a.1.c}", "1/2"),
        ("null", None),
        *((path, ABSENT) for path in ("a.2", "a.*.d", "a.b", "{no}/{x.y}")),
    ],
)
def test_paths(path, found):
    record = {"a": [{"b": 1}, {"c": 2.0}], "x.y": "dotted", "text": '{"k": [5]}', "null": None}
    assert find(record, path) == found


def test_a_map_of_names_alone_leaves_the_steps_to_the_format(read):
    run = {"messages": CHAT, "success": True, "eval": {"score": "0.5", "case": 3}}
    log = {"runs": [run, {"messages": CHAT}]}
    scored, unscored = read(log, records="runs", outcome="eval.score", task="eval.case")
    assert (scored.task, scored.outcome, scored.success, len(scored.steps)) == ("3", 0.5, False, 2)
    assert unscored.outcome is None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0, "-1"], [[(0, "a")], [(-1, "a")]]),
        (["False", True], [[(-1, "a")], [(1, "a")]]),
        (["incorrect", "Pass"], [[(-1, "a")], [(1, "a")]]),
        ([None, 1, -1, None], [[(1, "a"), (-1, "o")], []]),
        ({"3": -1}, [[], [(-1, "a")]]),
    ],
)
def test_labels_by_step_by_message_and_by_index(read, given, expected):
    assert labels(read({"messages": CHAT, "y": given}, label="y")[0]) == expected


def test_continues_needs_no_other_field(read):
    [episode] = read({"messages": [*CHAT[:2], CHAT[1]]}, continues=True)
    assert [step.continues for step in episode.steps] == [False, True]


def test_a_first_error_may_be_the_users_or_none(read):
    records = [{"messages": CHAT} | given for given in ({"y": "2"}, {"y": None}, {})]
    found = map(labels, read(*records, first_error="y"))
    assert list(found) == [[[(1, "a"), (-1, "o")], []], [[(1, "a")]] * 2, [[], []]]


def test_rows_join_their_tool_results_and_keep_their_rewards(read):
    calls = '[{"id": "c", "function": {"name": "f", "arguments": "{}"}}]'
    rows = [
        {"n": 1, "who": "assistant", "text": None, "tool_calls": calls, "r": "1", "ms": 4},
        {"n": 1.0, "who": "tool", "text": '["x"]', "tool_call_id": "c", "r": 0.5},
    ]
    [episode] = read(*rows, id="n", role="who", content="text", reward="r")
    [step] = episode.steps
    assert (step.text, step.reward, step.meta) == ("f({})", 1.5, {"ms": 4})
    assert step.observation == [{"role": "tool", "content": '["x"]', "tool_call_id": "c"}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tsak": "a"}, "unknown field 'tsak'. Did you mean 'task'"),
        ({"action": "a", "outcome": "scor"}, "unknown path 'scor'. Did you mean 'score'"),
        ({"messages": "nope"}, "nothing is at 'nope'.*'score'"),
        ({"action": "a", "observation": "three"}, "line 1: three: 3 values for 2 turns"),
        ({"action": "a", "label": "three"}, "line 1: three: 3 values for 2 steps"),
        ({"action": "a", "label": "a"}, "7 is not between -1 and 1; set fields.label_range"),
        ({"action": "a", "first_error": "score"}, "there is no turn 2"),
        ({"action": "a", "success": "score"}, "expected true or false, got 2"),
        ({"content": "score", "role": "score"}, "fields.id must name its conversation"),
        ({"content": "a"}, "content needs role or agent"),
        ({"action": "a", "messages": "a"}, "only one of"),
        ({"action": "a", "answer": "score"}, "answer needs reference"),
        ({"action": "a", "reason": "score"}, "reason needs label or first_error"),
        ({"action": "a", "label_range": [0, 1]}, "label_range needs label"),
        ({"action": "a", "order": "score"}, "line 1: fields.order sorts rows"),
    ],
)
def test_a_wrong_map_is_explained(read, fields, message):
    with pytest.raises(perstep.InputError, match=message):
        read({"a": [7, 8], "three": [1, 1, 1], "score": 2}, **fields)


def test_a_row_of_totals_is_not_an_episode(read):
    with pytest.raises(perstep.InputError, match="line 2: no row of 'Total' has a value for 'a'"):
        read({"n": 1, "a": "go", "r": 1}, {"n": "Total", "a": None, "r": 1}, id="n", action="a")


def test_a_map_from_the_shell(cli, tmp_path):
    (tmp_path / "a.csv").write_text("Run;Task;Did;Won\n1;t;x;yes\n1;t;y;\n2;t;z;no\n")
    (tmp_path / "map.toml").write_text('id = "run"\ntask = "task"\naction = "did"\nsuccess = "won"')
    pairs = ["id={Run}", "task=Task", "action=Did", "success=Won"]
    for given in ("--set fields=map.toml", " ".join(f"--set fields.{pair}" for pair in pairs)):
        assert cli(f"credit a.csv --method grpo --out b.jsonl --force {given}")[0] == 0
        signs = [[step.advantage > 0 for step in e.steps] for e in perstep.read("b.jsonl")]
        assert signs == [[True, True], [False]]


def test_the_docs_list_every_plain_key():
    page = (ROOT / "docs/logs.md").read_text()
    for fact, names in PLAIN_KEYS.items():
        assert f"| `{fact}` | `{'`, `'.join(names)}` |" in page
