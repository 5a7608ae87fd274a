import subprocess
import sys

import pytest

import perstep

from helpers import ROOT

LAKE = "train --env frozen-lake"


def test_run_then_credit(cli, model_folder):
    line = f"run --env frozen-lake --model {model_folder} --tasks 3 --samples 4"
    assert cli(f"{line} --set env.size=4 --out a/b.jsonl")[0] == 0
    assert cli("credit a/b.jsonl --method gigpo --set gamma=0.5 --out c.jsonl")[0] == 0
    played = perstep.read("a/b.jsonl")
    assert (len(played), len({e.group for e in played}), len(played[0].reference)) == (12, 3, 4)
    assert perstep.read("c.jsonl") == perstep.assign_credit(played, "gigpo", gamma=0.5)


def test_train_shows_progress_a_curve_and_an_episode(cli, model_folder):
    env = f"{ROOT}/examples/thermostat.py:Thermostat"
    status, out, err = cli(
        f"train --env {env} --model {model_folder} --updates 2 --set eval_episodes=9"
    )
    assert status == 0
    assert all(part in err for part in ("update 2/2", "success", "tokens saved", "time left"))
    assert all(
        part in out for part in ("Learning curve", "credit", "before", "after", "runs/thermostat-1")
    )


def test_text_from_a_log_is_shown_as_text(cli):
    perstep.write(
        [perstep.Episode(id="[/x]", steps=[{"action": "[red]\x1b[2J"}], outcome=1)], "log.jsonl"
    )
    status, out, _ = cli("credit log.jsonl")
    assert (status, "[red]\\x1b[2J" in out, "\x1b" in out) == (0, True, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("credit log.jsonl --method gigpoo", "unknown method 'gigpoo'. Did you mean 'gigpo'?"),
        ("credit log.jsonl --set gama=1", "unknown setting 'gama'. Did you mean 'gamma'?"),
        (
            "credit log.jsonl --set gamma=2",
            "setting gamma: input should be less than or equal to 1",
        ),
        ("credit log.jsonl --set gamma", "KEY=VALUE"),
        ("credit none.jsonl", "none.jsonl: No such file"),
        ("credit bad.py", "bad.py, line 1: not valid JSON"),
        ("credit log.jsonl --out log.jsonl/x", "log.jsonl"),
        ("credit log.jsonl --out .", "is a folder"),
        ("train", "name an environment"),
        ("train none.toml", "none.toml: No such file"),
        ("train log.jsonl", "log.jsonl: not valid TOML"),
        ("train --resume", "needs --out"),
        ("train --resume --out none", "no run to resume"),
        ("train --env frozenlake", "Did you mean 'frozen-lake'?"),
        ("train --env none.py:Env", "none.py: no such file"),
        ("train --env bad.py:Env", "ZeroDivisionError: division by zero (bad.py, line 1)"),
        (f"train --env {ROOT}/tests/games.py:Eco", "Did you mean 'Echo'?"),
        ("train --env pathlib:Path", "has no reset method"),
        (f"{LAKE} --set max_token=3", "Did you mean 'max_tokens'?"),
        (f"{LAKE} --set env.sise=3", "Did you mean 'env.size'?"),
        (f"{LAKE} --set env.size=big", "setting env.size: input should be a valid integer"),
        (f"{LAKE} --set temperature=0", "setting temperature: input should be greater than 0"),
        (f"{LAKE} --set top_k=2", "unknown setting: top_k is TRL's"),
        (f"{LAKE} --set history=-1", "setting history: give a number of turns, or 'full'"),
        (f"{LAKE} --set kl=-1", "setting kl"),
        (f"{LAKE} --set env.data=none.jsonl", "none.jsonl: no such file"),
        (f"{LAKE} --model ./none", "no such folder"),
        (f"{LAKE} --model .", "no config.json"),
        (f"{LAKE} --model a/b/c", "cannot load the model 'a/b/c'"),
        ("run --env frozen-lake --out log.jsonl", "already exists"),
        ("run --env frozen-lake --tasks 0", "setting tasks"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(cli, tmp_path, line, message):
    (tmp_path / "bad.py").write_text("x = 1 / 0\n")
    status, _, err = cli(line)
    assert (status, err.count("\n")) == (2, 1)
    assert message in err
    assert {path.name for path in tmp_path.iterdir()} <= {"bad.py", "log.jsonl", "__pycache__"}


def without_the_train_extra(line):
    heavy = ["torch", "transformers", "peft", "gymnasium", "matplotlib", "filelock", "safetensors"]
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy})); import perstep.__main__"
    return subprocess.run(
        [sys.executable, "-c", code, *line.split()], capture_output=True, text=True
    )


@pytest.mark.usefixtures("cli")
def test_the_core_install_works_on_logs_and_names_the_extra_for_the_rest():
    for line in ("credit log.jsonl", "methods", "methods --json"):
        assert without_the_train_extra(line).returncode == 0
    for line in (LAKE, f"run --env {ROOT}/tests/games.py:Echo"):
        refused = without_the_train_extra(line)
        assert (refused.returncode, "'train' extra" in refused.stderr) == (2, True)


def test_starting_a_command_imports_no_server_or_model_library():
    heavy = "{'fastapi', 'openai', 'scipy', 'torch'}"
    code = f"import sys, perstep.cli; print(sorted({heavy} & sys.modules.keys()))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"
