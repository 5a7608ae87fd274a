"""Every built-in prompt is in one file, and a user can replace any of them."""

import re
import tomllib

import pytest

import perstep
from perstep.core import prompts

from helpers import ROOT
from scripted_judge import Scripted, told

MINE = '[stepwise]\nquestion = "Is this {fine}?"\n[judge]\nrole = "Be strict."\n'


@pytest.fixture
def model(monkeypatch):
    scripted = Scripted()
    monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: scripted)
    return scripted


def test_the_file_has_just_the_prompts_that_the_code_uses():
    tables = tomllib.loads(prompts.BUILT_IN.read_text())
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    used = set(re.findall(r"prompt_text\(\s*[\"']([\w.]+)", source))
    assert used == {f"{table}.{key}" for table, own in tables.items() for key in own}


def test_the_built_in_file_is_a_valid_replacement():
    assert prompts.read_prompts(prompts.BUILT_IN)["stepwise.why"].startswith("Tell the agent")


def test_a_replacement_holds_for_one_call_alone(model, tmp_path):
    (file := tmp_path / "mine.toml").write_text(MINE)
    perstep.judge([told("hi")], "stepwise", judge_model="m", prompts=file)
    perstep.judge([told("hi")], "stepwise", judge_model="m")
    replaced = [p.startswith("Be strict.") and "Is this {fine}?" in p for p in model.prompts]
    assert replaced == [True, False]


def test_a_search_uses_them(model, model_folder, tmp_path):
    (file := tmp_path / "mine.toml").write_text(MINE)
    coins = f"{ROOT}/tests/games.py:ForkedCoins"
    given = {"search": "best-of-n", "judge_model": "m", "prompts": file, "tasks": 1}
    perstep.run(env=coins, model=model_folder, **given)
    assert {"Is this {fine}?" in prompt for prompt in model.prompts} == {True}


def test_a_run_keeps_them_and_resumes_without_the_file(model, model_folder, tmp_path):
    (file := tmp_path / "mine.toml").write_text(MINE)
    small = {"updates": 1, "tasks": 2, "eval_episodes": 1, "out": tmp_path / "run"}
    coins = f"{ROOT}/tests/games.py:Coins"
    perstep.train(env=coins, model=model_folder, judge="stepwise", prompts=file, **small)
    file.unlink()
    model.prompts.clear()
    perstep.train(out=tmp_path / "run", resume=True, updates=2)
    assert {"Is this {fine}?" in prompt for prompt in model.prompts} == {True}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"stepwise": {"questoin": "Hm?"}}, "Did you mean 'stepwise.question'"),
        ({"stepwise.question": " "}, "must be a text"),
        ({"stepwise.question": 3}, "must be a text"),
        ({"segment_dpo.question": "From {frist}?"}, r"has the fields \{first\}"),
        ({"segment_dpo.question": "{first.__class__}"}, "has the fields"),
        ({"segment_dpo.question": "A lone {"}, "Double any other brace"),
        ({"reaction.ask": "{} and {}"}, "has the fields"),
        ("absent.toml", "absent.toml"),
    ],
)
def test_a_bad_replacement_is_refused_before_any_call(model, given, cause):
    with pytest.raises(perstep.InputError, match=cause):
        perstep.judge([told("hi")], "stepwise", judge_model="m", prompts=given)
    assert model.prompts == []
