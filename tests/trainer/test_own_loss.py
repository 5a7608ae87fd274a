"""A user's loss on tokens."""

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import perstep
from perstep.pipeline.recipe_files import find

from games import Coins
from manual import shown

RECIPE = 'stages = [{ credit = "grpo" }, { learn = "policy", objectives = { "%s" = 1.0 } }]'


@pytest.fixture
def train(model_folder, tmp_path):

    def train(code, recipe=RECIPE % "mine.py:mine", **settings):
        (tmp_path / "mine.py").write_text(code)
        (tmp_path / "mine.toml").write_text(recipe)
        small = {"updates": 1, "tasks": 4, "samples": 8, "eval_episodes": 1, "dtype": "float32"}
        small |= {"method": f"{tmp_path}/mine.toml", "out": tmp_path / str(len(settings))}
        out = perstep.train(env=Coins, model=model_folder, **small | settings).out
        state = load_file(out / "checkpoints" / "latest.safetensors")
        return {key: value for key, value in state.items() if key.startswith("exp_avg/")}

    return train


def test_the_soft_gate_in_the_docs_starts_with_the_policy_gradient(train):
    """Its slope at a ratio of 1 is -A, whatever tau is."""
    code, recipe = (shown("extending", kind, "soft_gate") for kind in ("python", "toml"))
    plain = train("", RECIPE % "policy_gradient")
    assert any(moment.any() for moment in plain.values())
    assert_close(train(code, recipe, tau=3, epochs=1, pack_tokens=40), plain)


def test_a_loss_as_the_method_stands_for_the_recipe_in_the_docs(tmp_path):
    (tmp_path / "mine.py").write_text(shown("extending", "python", "soft_gate"))
    (tmp_path / "mine.toml").write_text(shown("extending", "toml", "soft_gate"))

    alone, written = find(f"{tmp_path}/mine.py:soft_gate"), find(f"{tmp_path}/mine.toml")

    assert (alone.settings, alone.stages) == (written.settings, written.stages)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("): return tokens.ratio.mean()", "one loss for each token"),
        ("): return tokens.advantage", "has no gradient"),
        ("): return tokens.reward", r"mine raised AttributeError.*line 3"),
        (", agg=1): ...", "a name that perstep uses"),
    ],
)
def test_a_wrong_loss_is_explained(train, rest, cause):
    with pytest.raises(perstep.InputError, match=cause):
        train(f"import perstep\n@perstep.token_loss\ndef mine(tokens{rest}")
