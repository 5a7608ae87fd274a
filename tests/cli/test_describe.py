"""`perstep describe`, and the warning of what was left out."""

import json
from pathlib import Path

import pytest

KEY = "sk-proj-" + "a1B2c3D4" * 6


@pytest.fixture(autouse=True)
def logs(cli):
    asked = [{"type": "text", "text": f"Use {KEY} \x1b[2J"}, {"type": "hologram"}]
    call = {"name": "refund", "arguments": {"id": 7}}
    messages = [
        {"role": "user", "content": asked},
        {"role": "assistant", "tool_calls": [call], "usage": {"input_tokens": 9}},
        {"role": "tool", "content": '{"success": false}'},
        {"role": "assistant", "content": "Done."},
    ]
    records = [
        {"messages": messages[-1:], "Task ID": 1, "reward": 1, "grade": 0.5, "note": KEY},
        {"messages": messages, "metadata": {"task": 2}, "grade": 0.1},
    ]
    Path("logs").mkdir()
    Path("logs/chat.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    Path("logs/prices.json").write_text('{"kayak": 20}')


def test_it_says_how_a_log_was_read(cli):
    found = json.loads(cli("describe logs --json")[1])
    assert found["files"] == [{"path": "logs/chat.jsonl", "format": "chat", "episodes": 2}]
    assert [found[name] for name in ("episodes", "steps", "calls", "errors")] == [2, 3, 1, 1]
    assert found["origins"] == {
        "task": {"Task ID": 1, "metadata.task": 1},
        "outcome": {"reward": 1},
    }
    assert (found["known"]["tokens"], found["known"]["cost"]) == (1, 0)
    assert found["keys"]["tool"]["values"] == {"refund": 1}
    assert (found["example"]["id"], found["ignored_files"]) == ("chat/2", ["logs/prices.json"])
    [(what, count)] = found["left_out"].items()
    assert ("hologram" in what, count) == (True, 1)


def test_a_field_map_is_an_origin(cli):
    found = json.loads(cli("describe logs --json --set fields.outcome=grade")[1])
    assert found["origins"]["outcome"] == {"grade": 2}


def test_the_page_shows_no_key_and_no_control_character(cli):
    status, out, _ = cli("describe logs")
    assert status == 0
    assert all(part in out for part in ('refund({"id": 7})', "from Task ID in 1", "hologram"))
    assert "\x1b" not in out
    assert KEY[:16] not in out + cli("describe logs --json")[1]


def test_other_commands_warn_once_of_what_was_left_out(cli):
    assert cli("eval logs")[2].count("hologram") == 1
    assert "hologram" not in cli("describe logs")[2]


def test_a_log_in_plain_text_is_pointed_to_a_reader(cli, tmp_path):
    (tmp_path / "runs.txt").write_text("Trial 1, Monday\nQuestion: Who?\nThought 1: Hm, well.\n")
    assert "needs a reader of yours" in cli("describe runs.txt")[2]
