"""What all the commands on logs share."""

import json
from pathlib import Path

import pytest

import perstep

from calling import call, gold, run, talk
from helpers import episode


@pytest.mark.parametrize("command", ["credit", "judge", "export"])
def test_no_command_replaces_its_input_or_misnames_its_output(cli, command):
    text = json.dumps([{"messages": [{"role": "assistant", "content": "a"}], "reward": 1}])
    Path("logs").mkdir()
    Path("logs/chat.json").write_text(text)
    Path("link").symlink_to("logs/chat.json")
    for line, cause in [
        ("logs/chat.json --out link", "never changed"),
        ("logs --out logs/chat.json", "never changed"),
        ("logs --out out.jsonl.gz", "name a .jsonl file"),
        ("logs --out -", "name a .jsonl file"),
    ]:
        status, _, error = cli(f"{command} {line}")
        assert (status, cause in error) == (2, True)
    assert Path("logs/chat.json").read_text() == text


@pytest.mark.parametrize("command", ["credit", "judge", "blame", "eval", "export", "view"])
def test_a_misspelt_setting_of_reading_is_named(cli, command):
    assert "Did you mean 'skip_bad'" in cli(f"{command} log.jsonl --set skipbad=true")[2]


def test_blame_gives_ten_examples_that_cover_the_causes(cli):
    wanted = [gold("pay", n=1)]
    log = [run(call("pay", n=2), wanted=wanted)] * 30 + [run(talk("Bye"), wanted=wanted)]
    perstep.write(log, "many.jsonl")
    text = cli("blame many.jsonl")[1]
    assert (text.count(": wrong argument"), text.count(": omitted action")) == (9, 1)
    assert "And 21 more" in text
    assert cli("blame many.jsonl --all")[1].count(": wrong argument") == 30


@pytest.mark.parametrize("kind", ["sft", "kto", "stepwise"])
def test_no_row_holds_what_only_the_user_saw(cli, kind):
    hidden = {"role": "tool", "content": "private", "requestor": "user"}
    first = {"action": "Restart it.", "observation": [hidden, {"role": "user", "content": "Done."}]}
    opening = [{"role": "user", "content": "Help"}]
    perstep.write([run(first, talk("Good."), outcome=1, messages=opening)], "dual.jsonl")
    assert cli(f"export dual.jsonl --as {kind} --out rows.jsonl")[0] == 0
    rows = Path("rows.jsonl").read_text()
    assert ("Done." in rows, "private" in rows) == (True, False)


def test_eval_says_what_it_makes_of_large_outcomes(cli):
    perstep.write([episode(2), episode(10)], "scale.jsonl")
    assert "Outcomes reach 10" in cli("eval scale.jsonl")[1]
    perstep.write([episode(1e308)] * 2, "huge.jsonl")
    assert "too large" in cli("eval huge.jsonl --json")[2]
