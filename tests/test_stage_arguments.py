"""Each stage has its own arguments, and a bare setting reaches every stage that takes it."""

import tomllib

import pytest

import perstep
from perstep.api import optimizing
from perstep.config.resolve import resolve
from perstep.core.settings import TrainSettings
from perstep.pipeline.recipe_files import find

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


def test_a_run_saves_each_stages_value_and_resumes_with_them(recipe, model_folder, tmp_path):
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


def test_one_stages_setting_cannot_change_on_resuming(model_folder, tmp_path):
    small = {"updates": 0, "eval_episodes": 1, "out": (out := tmp_path / "run")}
    perstep.train(env=f"{ROOT}/tests/games.py:Coins", model=model_folder, method="grpo", **small)
    for changed in ({"grpo.use_std": False}, {"grpo": {"use_std": False}}, {"kl.kl": 0.5}):
        with pytest.raises(perstep.InputError, match="cannot resume with"):
            perstep.train(out=out, resume=True, **changed)
    perstep.train(out=out, resume=True, **{"grpo.use_std": True})


def test_a_judge_keeps_its_own_model_beside_the_rewriters():
    given = {"env": "frozen-lake", "judge": "rubric", "rubric.judge_model": "grader"}
    for rewriter in ({}, {"judge_model": "rewriter"}):
        config = optimizing._configured(given | rewriter)
        [slot] = [slot for slot in config.method.slots if slot.label == "rubric"]
        assert slot.values(config.method_settings)["judge_model"] == "grader"
        assert config.settings.judge_model == rewriter.get("judge_model")


def test_only_the_name_of_a_part_is_looked_for_beside_the_recipe(recipe):
    stage = '{ transform = "branch", at = "mine.py:low", hint = "See main.py: line 3" }'
    arguments = find(path := recipe(stage)).stages[0].arguments
    assert arguments == {"at": f"{path.removesuffix('toml')}py:low", "hint": "See main.py: line 3"}


def test_a_bonus_for_entropy_reaches_free_text_under_either_name():
    for key in ("entropy", "entropy.entropy"):
        config = resolve(TrainSettings, {"env": "frozen-lake", key: 0.1})
        assert config.method_settings["explore"] == "all"


def test_the_listing_tells_two_stages_settings_apart(recipe, cli):
    assert "low.threshold=1.0 high.threshold=9.0" in cli(f"methods {recipe(BOTH)}")[1]


def test_a_wrong_place_to_branch_at_is_refused_before_any_play(recipe):
    with pytest.raises(perstep.InputError, match="Did you mean 'errors'"):
        resolve(
            TrainSettings,
            {"env": "frozen-lake", "method": recipe('{transform="branch", at="erors"}')},
        )


def test_a_shaping_named_as_an_estimator_is_told_its_own_stage(recipe):
    with pytest.raises(perstep.InputError, match='"steptool", credit = "gae_turn", gamma'):
        find(recipe('{ credit = "steptool" }'))
