"""Three processes that share the packs get the gradient of one, whatever the objective."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import distributed as dist

import perstep
from perstep.core.data import Data
from perstep.core.episode import Feedback
from perstep.core.errors import InputError
from perstep.core.settings import TrainSettings
from perstep.engine import team
from perstep.engine.core import Engine
from perstep.engine.layers import speed_up
from perstep.engine.packing import Limits, ScoreRequest, balanced, cut
from perstep.models.local import LocalModel
from perstep.trainer.learner import Learner
from perstep.trainer.objectives.distillation import distill
from perstep.trainer.objectives.dpo import dpo
from perstep.trainer.objectives.policy_gradient import kl, policy_gradient
from perstep.trainer.objectives.value_head import value_loss

from games import Coins
from helpers import play

SIZE = 3
KINDS = {"copied": (4, speed_up), "whole": (0, speed_up), "sharded": (4, team.shard)}
OBJECTIVES = {
    "ppo": [policy_gradient, value_loss, kl],
    "gspo": [partial(policy_gradient, ratio="sequence")],
    "dpo": [dpo],
    "distill": [partial(distill, top_k=5)],
}


def engines(model, rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=SIZE)
    settings = TrainSettings(model=model, pack_tokens=70)
    return {name: Engine.load(settings, lora, place=place) for name, (lora, place) in KINDS.items()}


@pytest.fixture(scope="module")
def led(model_folder, tmp_path_factory):
    store = tmp_path_factory.mktemp("team") / "store"
    command = [sys.executable, __file__, model_folder]
    single = os.environ | {"OMP_NUM_THREADS": "1"}
    followers = [subprocess.Popen([*command, str(n), store], env=single) for n in range(1, SIZE)]
    with team.leading(found := engines(model_folder, 0, store)):
        yield found
    assert [follower.wait(60) for follower in followers] == [0, 0]
    dist.destroy_process_group()


def batch(engine, tasks):
    policy = LocalModel(engine, TrainSettings(max_tokens=3))
    episodes = play(partial(Coins, free=True), policy, tasks=tasks, samples=4)
    episodes = perstep.assign_credit(episodes, "grpo")
    for step in (step for episode in episodes for step in episode.steps):
        step.meta["value_target"] = step.reward
        step.feedback.append(Feedback(source="critic", text="say left"))
    return episodes


def learned(engine, episodes, objectives):
    """Return the metrics, and the gradient of each of two optimiser steps."""
    settings = TrainSettings(learning_rate=0.01, epochs=2, max_grad_norm=1e9)
    learner, gradients = Learner(engine, settings), []
    head = engine.network.value_head
    weights = [*engine.weights.values(), head.weight]

    def descend():
        """Adam would make much of the rounding in a gradient near 0."""
        used = [weight for weight in weights if weight.grad is not None]
        gradients.append(torch.cat([weight.grad.flatten() for weight in used]))
        for weight in used:
            weight.data -= 0.1 * weight.grad

    learner._optimiser.step = descend
    for tensor in (head.weight.data, head.moments):
        tensor.zero_()
    engine.restart()
    engine.set_version(0)
    metrics = learner.learn(Data(episodes), [(1.0, one) for one in objectives])
    return metrics, gradients, head.moments


@pytest.mark.isolated
@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_is_that_of_one_process(led, model_folder, kind, objective, tasks):
    alone = Engine.load(TrainSettings(model=model_folder), KINDS[kind][0])
    episodes = batch(alone, tasks)
    metrics, gradients, moments = learned(led[kind], episodes, OBJECTIVES[objective])
    expected, wanted, seen = learned(alone, episodes, OBJECTIVES[objective])
    metrics["pair_accuracy"] = expected["pair_accuracy"] = 0  # at the start, rounding decides it
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert torch.allclose(moments, seen, rtol=1e-3, atol=1e-3)
    for gradient, right in zip(gradients, wanted, strict=True):
        assert (gradient - right).norm() < 1e-4 * right.norm()


@pytest.mark.isolated
def test_each_process_holds_its_part_of_a_sharded_model_and_none_samples(led):
    layer = led["sharded"].network.model.get_base_model().model.layers[0]
    weight = layer.mlp.up_proj.base_layer.weight
    assert weight.to_local().numel() == weight.numel() / SIZE
    with pytest.raises(InputError, match="which a sharded model cannot do"):
        led["sharded"].sampler.step()


@pytest.mark.parametrize(("ways", "budget"), [(2, 999), (4, 999), (3, 100), (8, 100)])
def test_packs_are_balanced_by_the_tokens_of_their_trees(ways, budget):
    asked = [ScoreRequest((task,) * 10, (n,) * 11) for task in range(6) for n in range(10, 18)]
    limits = Limits(999, budget)
    packs, plain = balanced(asked, limits, ways), list(cut(asked, limits))
    sizes, rounds = [len(pack.tree) for pack in packs], -(-len(plain) // ways)
    assert sorted(place for pack in packs for place in pack.places) == list(range(48 * 11))
    assert len(packs) <= rounds * ways
    assert sum(sizes[::ways]) <= 1.2 * sum(sizes) / ways


if __name__ == "__main__":
    team.follow(engines(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
