import pytest

import perstep
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT, advantages, episode

PARTS = """
from perstep.credit import discount, normalise
from perstep.trainer.objectives.base import Loss
from perstep.trainer.objectives.loss_mask import LossMask

def to_go(batch, *, gamma: float = 1.0):
    return normalise(discount(batch.reward, gamma, batch), batch.group)

def short(batch):
    return [0.0]

def drop_first(episodes):
    return episodes[1:]

def imitate(data, engine):
    batch = LossMask(data.episodes, engine)
    def share(scores):
        return -batch.share(scores.logprobs), {"mine": batch.share(scores.logprobs)}
    return Loss(batch.requests, share)
"""
RECIPE = """
settings = { gamma = 0.5 }
[[stages]]
transform = "parts.py:drop_first"
[[stages]]
credit = "parts.py:to_go"
[[stages]]
learn = "policy"
objectives = { "parts.py:imitate" = 1.0 }
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "mine.toml").write_text(RECIPE)
    return tmp_path


def test_a_plain_function_is_a_method(folder):
    assert advantages([episode(1, "ab")], f"{folder}/parts.py:to_go", gamma="0.5") == [
        [-0.25, 0.25]
    ]


def test_an_estimator_with_the_wrong_shape_is_refused(folder):
    with pytest.raises(perstep.InputError, match=r"shape \(1,\) for 2 steps"):
        advantages([episode(1, "ab")], f"{folder}/parts.py:short")


def test_a_recipe_file_runs_its_stages_in_order_with_its_settings(folder):
    assert advantages([episode(9), episode(1, "ab")], f"{folder}/mine.toml") == [[-0.25, 0.25]]


def test_a_recipe_file_trains_with_no_edit_to_the_trainer(folder, model_folder):
    env, out = f"{ROOT}/tests/games.py:Echo", folder / "run"
    perstep.train(
        env=env,
        model=model_folder,
        method=f"{folder}/mine.toml",
        out=out,
        updates=1,
        eval_episodes=1,
        imitate=2,
    )
    [row] = RunFolder(out).rows()
    assert (row["drop_first_dropped"], row["loss"]) == (1, pytest.approx(-2 * row["mine"]))


def test_a_bad_recipe_is_named(folder):
    (folder / "bad.toml").write_text('[[stages]]\ncredits = "x"')
    with pytest.raises(perstep.InputError, match=r"bad.toml: stages\[0\]: a stage needs one of"):
        advantages([], f"{folder}/bad.toml")
