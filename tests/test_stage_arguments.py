"""Each stage has its own arguments, and a bare setting reaches every stage that takes it."""

import tomllib

import pytest

import perstep

from helpers import ROOT, episode

PARTS = """
def low(episodes, *, threshold: float = 1.0):
    yield from ((episode, threshold) for episode in episodes)

def high(episodes, *, threshold: float = 9.0):
    yield from ((episode, threshold) for episode in episodes)
"""
BOTH = '{ judge = "mine.py:low" }, { judge = "mine.py:high" }'


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "mine.py").write_text(PARTS)

    def write(stages, settings=""):
        ending = '{ credit = "grpo" }, { learn = "policy" }'
        (file := tmp_path / "mine.toml").write_text(f"{settings}\nstages = [{stages}, {ending}]")
        return str(file)

    return write


def thresholds(method, **settings):
    first, _ = perstep.assign_credit([episode(1), episode(0)], method, **settings)
    return [entry.score for entry in first.feedback]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [1, 9]),
        ({"threshold": 5}, [5, 5]),
        ({"high.threshold": 5}, [1, 5]),
        ({"threshold": 2, "high.threshold": 5}, [2, 5]),
    ],
)
def test_two_stages_keep_their_own_defaults(recipe, given, expected):
    assert thresholds(recipe(BOTH), **given) == expected


def test_the_stage_outranks_the_recipe_and_the_user_outranks_both(recipe):
    stages = '{ judge = "mine.py:low", threshold = 3 }, { judge = "mine.py:high" }'
    method = recipe(stages, "settings = { threshold = 4 }")
    assert (thresholds(method), thresholds(method, threshold=5)) == ([3, 4], [5, 5])


def test_a_judges_fixed_settings_are_never_overridden(recipe):
    stages = '{ judge = "mine.py:low", settings = { threshold = 3 } }, { judge = "mine.py:high" }'
    assert thresholds(recipe(stages), threshold=5) == [3, 5]
    with pytest.raises(perstep.InputError, match=r"unknown setting 'low\.threshold'"):
        thresholds(recipe(stages), **{"low.threshold": 5})


def test_a_second_use_of_a_part_is_numbered(recipe):
    method = recipe('{ judge = "mine.py:low", threshold = 2 }, { judge = "mine.py:low" }')
    assert thresholds(method, **{"low_2.threshold": 7}) == [7]  # it replaces the first's feedback


@pytest.mark.parametrize(
    ("stage", "given", "cause"),
    [
        ('{ judge = "mine.py:low", treshold = 3 }', {}, "Did you mean 'threshold'"),
        ('{ judge = "mine.py:low", threshold = "much" }', {}, "threshold: input should be"),
        (BOTH, {"high.threshold": "much"}, "setting high.threshold: input should be"),
        (BOTH, {"hihg.threshold": 1}, "Did you mean 'high.threshold'"),
    ],
)
def test_a_wrong_argument_is_named(recipe, stage, given, cause):
    with pytest.raises(perstep.InputError, match=cause):
        thresholds(recipe(stage), **given)


def test_a_run_saves_each_stages_value_and_resumes_with_them(
    recipe, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("perstep.trainer.report.plot", lambda *_: None)
    (config := tmp_path / "run.toml").write_text("[high]\nthreshold = 5")
    small = {"updates": 1, "tasks": 2, "eval_episodes": 1, "out": (out := tmp_path / "run")}
    coins = f"{ROOT}/tests/games.py:Coins"
    perstep.train(config, env=coins, model=model_folder, method=recipe(BOTH), **small)
    saved = tomllib.loads((out / "config.toml").read_text())
    assert (saved["low.threshold"], saved["high.threshold"], "threshold" in saved) == (1, 5, False)
    with pytest.raises(perstep.InputError, match="cannot resume with threshold"):
        perstep.train(out=out, resume=True, updates=2, threshold=5)
    perstep.train(out=out, resume=True, updates=2)
    [first, *_] = perstep.read(out / "episodes" / "000002.jsonl")
    assert [entry.score for entry in first.feedback] == [1, 5]
