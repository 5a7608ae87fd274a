"""The plug-in inside verl itself. `verl.txt` says how to install it. Nothing here starts Ray."""

import sys
import tomllib
import warnings
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
import torch

import perstep
from perstep.core.errors import InputError

from helpers import ROOT

pytestmark = pytest.mark.slow

MASK = [
    [1, 1, 0, 0, 1, 0, 1, 1],
    [1, 0, 0, 0, 0, 0, 0, 0],
    [1, 1, 1, 0, 1, 1, 0, 0],
    [1, 0, 1, 0, 0, 0, 0, 0],
    [1, 1, 0, 1, 1, 0, 0, 0],
]
GROUPS = ["a", "b", "a", "b", "a"]
REWARDS = [[0.5, 0.0, 1.0], [0.25], [-0.5, 0.0], [0.0, 2.0], [0.0, 1.0]]  # by turn


def take_antlr():
    """Unload ANTLR, of which verl's omegaconf needs an older version than math-verify has."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("antlr4")}


@pytest.fixture(scope="module")
def verl():
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(sys, "path", [str(Path(sys.prefix, "verl")), *sys.path])
        ours = take_antlr()
        package = pytest.importorskip("verl", reason="no verl: see tests/integrations/verl.txt")
        for module in ("trainer.ppo.ray_trainer", "experimental.agent_loop.agent_loop"):
            import_module(f"verl.{module}")
        take_antlr()
        sys.modules.update(ours)
        yield package
        assert not import_module("ray").is_initialized()


@pytest.fixture
def plugin(verl):
    return import_module("perstep.integrations.verl")


@pytest.fixture
def rewards(plugin):
    return torch.stack([plugin.token_rewards(*row) for row in zip(REWARDS, MASK, strict=True)])


def computed(verl, name, rewards, mask=MASK, **settings):
    """Advantages by verl's own `compute_advantage`, under its own default configuration."""
    configs = import_module("omegaconf").OmegaConf
    config = configs.load(Path(verl.__file__).parent / "trainer/config/ppo_trainer.yaml").algorithm
    config = configs.merge(config, {"perstep": settings} if settings else {})
    configs.set_struct(config, True)
    tensors = {"token_level_rewards": rewards, "response_mask": torch.tensor(mask)}
    data = verl.DataProto.from_dict(tensors, {"uid": np.array(GROUPS, dtype=object)})
    data = verl.trainer.ppo.ray_trainer.compute_advantage(data, name, config=config)
    return data.batch["advantages"]


def test_importing_verl_registers_the_estimators(verl):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = {point.name: point.value for point in entry_points(group="verl.plugins")}
    assert installed.items() >= project["entry-points"]["verl.plugins"].items()
    names = verl.trainer.ppo.core_algos.ADV_ESTIMATOR_REGISTRY.keys()
    assert {"perstep", "perstep_grpo", "perstep_gtpo"} <= names
    assert not {"perstep_gigpo", "perstep_ppo"} & names


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("grpo", "grpo"), ("rloo", "rloo"), ("reinforce++-baseline", "reinforce_plus_plus_baseline")],
)
def test_the_methods_that_verl_has_too_agree(verl, rewards, ours, theirs):
    as_verl = {"episode_stats": "tokens"} if "++" in ours else {}
    got = computed(verl, f"perstep_{ours}", rewards, **as_verl)
    assert torch.allclose(got, computed(verl, theirs, rewards), atol=1e-5)


def test_turn_rewards_reach_their_turns(verl, rewards):
    log = [
        {"group": group, "steps": [{"reward": r} for r in [*row[:-1], 0]], "outcome": row[-1]}
        for group, row in zip(GROUPS, REWARDS, strict=True)
    ]
    a, b, c = (step.advantage for step in perstep.assign_credit(log, "gtpo", gamma=0.5)[0].steps)
    got = computed(verl, "perstep_gtpo", rewards, gamma=0.5)
    assert len({a, b, c}) == 3
    assert got[0].tolist() == pytest.approx([a, a, 0, 0, b, 0, c, c], abs=1e-6)
    assert torch.equal(got, computed(verl, "perstep", rewards, method="gtpo", gamma=0.5))
    on_observations = rewards.roll(1, dims=1).where(torch.arange(5)[:, None] > 0, rewards)
    assert torch.equal(got, computed(verl, "perstep_gtpo", on_observations, gamma=0.5))


def test_every_registered_estimator_gives_credit(verl, rewards):
    registry = verl.trainer.ppo.core_algos.ADV_ESTIMATOR_REGISTRY
    silent = [n for n in registry if "perstep_" in n and not computed(verl, n, rewards).any()]
    assert not silent


@pytest.mark.parametrize("fault", ["padding", "nan"])
def test_a_row_with_no_turn_or_no_number_is_left_out(verl, rewards, fault):
    mask = [*MASK[:4], [0] * 8] if fault == "padding" else MASK
    rewards[4, 4] = 0 if fault == "padding" else torch.nan
    got = computed(verl, "perstep_grpo", rewards, mask, use_std=False)
    assert got[::2, 0].tolist() == [1, -1, 0]


def test_the_agent_loop_in_the_docs_puts_turn_rewards_into_rm_scores(verl):
    blocks = (ROOT / "docs/integrations.md").read_text().split("```")
    [code] = (block.removeprefix("python") for block in blocks if "class TurnOutput" in block)
    exec(code, names := {})
    ids = {"prompt_ids": [1], "response_ids": [2] * 8, "response_mask": MASK[0], "metrics": {}}
    output = names["TurnOutput"](**ids, turn_rewards=[0.5, -1, 0], reward_score=2)
    assert output.as_dict()["rm_scores"].tolist() == [0, 0.5, 0, 0, -1, 0, 0, 2]


def test_bad_input_is_refused(verl, plugin, rewards):
    with pytest.raises(InputError, match="Did you mean 'gamma'"):
        computed(verl, "perstep_gtpo", rewards, gama=0.5)
    with pytest.raises(InputError, match="no text to judge"):
        computed(verl, "perstep_gtpo", rewards, judge="errors")
    with pytest.raises(InputError, match="name a method"):
        computed(verl, "perstep", rewards)
    with pytest.raises(InputError, match="2 rewards for the 3 turns"):
        plugin.token_rewards([0, 1], MASK[0])
