"""Each recipe that trains nothing runs on a tiny model. Scripted ones test what sets it apart."""

import pytest

import perstep
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import JudgeStage, LearnStage
from perstep.pipeline.recipe_files import builtin

from games import ForkedCoins
from scripted_judge import told

pytestmark = pytest.mark.slow

UNTRAINED = [r for r in builtin() if not any(isinstance(s, LearnStage) for s in r.stages)]
OF_PICTURES = {"previews", "previewdiff", "ppad"}  # these run on a tiny denoiser, in tests/visual


def approve(messages, reply):
    return True


def given(recipe, model, folder):
    (folder / "notes.txt").write_text("Call the coin that is shown.")
    (folder / "rubric.toml").write_text('[[criteria]]\ntext = "It calls the coin."')
    (folder / "guidance.json").write_text('{"lessons": [{"state": "left", "text": "Go left."}]}')
    needs = {"strong_model": model, "documents": folder / "notes.txt", "judge_tokens": 16}
    needs |= {"reviewer": f"{__file__}:approve", "rubric_file": folder / "rubric.toml"}
    needs |= {"branches": 2, "width": 2, "rounds": 1, "budget_tokens": 100_000}
    needs |= {
        "corrector": model,
        "lessons": folder,
        "threshold": -1 if recipe.name == "block" else 0,
    }
    offered = Pipeline(recipe, learns=True).offered
    return {"model": model} | {key: value for key, value in needs.items() if key in offered}


@pytest.mark.parametrize(
    "recipe", [r for r in UNTRAINED if r.search and r.name not in OF_PICTURES], ids=lambda r: r.name
)
def test_a_search_plays_an_episode(recipe, model_folder, tmp_path):
    small = {"tasks": 1, "max_tokens": 4, "dtype": "float32"}
    settings = given(recipe, model_folder, tmp_path) | small
    log = perstep.run(env={"name": ForkedCoins, "free": True}, search=recipe.name, **settings)
    assert log[0].status != "failed", log[0].reason
    assert any(step.tokens for episode in log for step in episode.steps)


@pytest.mark.parametrize(
    "recipe",
    [r for r in UNTRAINED if all(isinstance(stage, JudgeStage) for stage in r.stages)],
    ids=lambda r: r.name,
)
def test_a_recipe_of_judges_answers_or_says_that_it_could_not(recipe, model_folder, tmp_path):
    settings = given(recipe, model_folder, tmp_path)
    [judged] = perstep.judge([told("left", outcome=0)], recipe.name, **settings)
    sources = {entry.source for of in (judged, *judged.steps) for entry in of.feedback}
    assert recipe.stages[-1].name in sources
