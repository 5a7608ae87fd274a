"""Three processes that share the packs get the gradient of one, whatever the objective."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed as dist

import perstep
from perstep.core.data import Data
from perstep.core.episode import Feedback
from perstep.core.errors import InputError
from perstep.core.settings import TrainSettings
from perstep.engine import team
from perstep.engine.attribution import attribute
from perstep.engine.core import Engine
from perstep.engine.packing import Limits, ScoreRequest, balanced, cut
from perstep.engine.sharding import ShardedEngine
from perstep.models.local import LocalModel
from perstep.trainer.learner import Learner
from perstep.trainer.objectives.distillation import distill
from perstep.trainer.objectives.dpo import dpo
from perstep.trainer.objectives.policy_gradient import kl, policy_gradient
from perstep.trainer.objectives.value_head import value_loss

import tiny
from games import Coins
from helpers import play

SIZE = 3
MODELS = {
    "llama": tiny.model,
    "tied": partial(tiny.model, "gemma4_text", **tiny.TREE["gemma4_text"]),  # and with experts
    "wrapped": partial(tiny.wrapped, "qwen3.5"),  # on the flat path, with a frozen tower
}


class Kind(NamedTuple):
    lora_rank: int
    sharded: bool = True
    model: str = "llama"
    dtype: str = "float32"
    checkpointing: bool = False


PLAIN = {
    "copied": Kind(4, sharded=False),
    "whole": Kind(0, sharded=False),
    "sharded": Kind(4),
    "sharded-whole": Kind(0),
}
UNUSUAL = {
    "tied": Kind(0, model="tied", checkpointing=True),
    "tied-lora": Kind(4, model="tied"),
    "wrapped": Kind(0, model="wrapped"),
}
HALVED = {"bfloat16": Kind(0, dtype="bfloat16"), "bfloat16-lora": Kind(4, dtype="bfloat16")}
KINDS = PLAIN | UNUSUAL | HALVED
OBJECTIVES = {
    "ppo": [policy_gradient, value_loss, kl],
    "gspo": [partial(policy_gradient, ratio="sequence")],
    "dpo": [dpo],
    "distill": [partial(distill, top_k=5)],
}
ASKED = [ScoreRequest((3, 4, n), (n, 7, 8)) for n in range(10, 14)]


def loaded(folder, kind, load=Engine.load, **settings):
    settings = TrainSettings(model=str(Path(folder, kind.model)), dtype=kind.dtype, **settings)
    return load(settings, kind.lora_rank, 0, kind.checkpointing)


def engines(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=SIZE)
    loads = {False: Engine.load, True: ShardedEngine.load_part}
    return {n: loaded(folder, k, loads[k.sharded], pack_tokens=70) for n, k in KINDS.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    for name, make in MODELS.items():
        tiny.save(folder / name, make())
    return folder


@pytest.fixture(scope="module")
def led(folder):
    command = [sys.executable, __file__, folder]
    single = os.environ | {"OMP_NUM_THREADS": "1"}
    followers = [subprocess.Popen([*command, str(n)], env=single) for n in range(1, SIZE)]
    with team.leading(found := engines(folder, 0)):
        yield found
    assert [follower.wait(60) for follower in followers] == [0, 0]
    dist.destroy_process_group()


@pytest.fixture
def pair(led, folder, kind):
    """A new learner on all the processes, and one on this alone."""
    return learner_of(led[kind]), learner_of(loaded(folder, KINDS[kind]))


def batch(engine, tasks):
    policy = LocalModel(engine, TrainSettings(max_tokens=3))
    episodes = play(partial(Coins, free=True), policy, tasks=tasks, samples=4)
    episodes = perstep.assign_credit(episodes, "grpo")
    for step in (step for episode in episodes for step in episode.steps):
        step.meta["value_target"] = step.reward
        step.feedback.append(Feedback(source="critic", text="say left"))
    return episodes


def learner_of(engine):
    """With a small epsilon, Adam would make much of the rounding in a gradient near 0."""
    settings = TrainSettings(
        learning_rate=0.1, adam_epsilon=1, weight_decay=0.01, epochs=2, max_grad_norm=0.5
    )
    head = engine.network.value_head
    for tensor in (head.weight.data, head.moments):
        tensor.zero_()
    learner = Learner(engine, settings)
    learner.restart()
    engine.set_version(0)
    return learner


def learn(pair, objectives, tasks=1):
    """Teach both the same batch, and return the metrics of each."""
    data = Data(batch(pair[1].engine, tasks))
    metrics = [learner.learn(data, [(1.0, one) for one in objectives]) for learner in pair]
    return [own | {"pair_accuracy": 0} for own in metrics]  # at the start, rounding decides it


def assert_same_state(pair, tolerance=2e-4):
    """Adam's first moment is a sum of the clipped gradients."""
    ours, theirs = (learner.state() for learner in pair)
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}
    assert any(key.startswith("exp_avg/") for key in theirs)
    for kind in {key.partition("/")[0] for key in theirs}:
        keys = [key for key in theirs if key.startswith(f"{kind}/")]
        got, wanted = (torch.cat([own[key].flatten() for key in keys]) for own in (ours, theirs))
        allowed = tolerance / 100 if kind in ("weight", "average") else tolerance
        assert (got - wanted).norm() <= allowed * wanted.norm(), kind


def copy_of(state):
    return {key: tensor.clone() for key, tensor in state.items()}


@pytest.mark.isolated
@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("kind", PLAIN)
def test_the_gradient_and_the_step_are_those_of_one_process(pair, objective, tasks):
    metrics, expected = learn(pair, OBJECTIVES[objective], tasks)
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert_same_state(pair)


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["sharded", "sharded-whole", *UNUSUAL])
def test_a_sharded_model_is_saved_and_published_as_one_process_would(pair, tmp_path):
    metrics, expected = learn(pair, OBJECTIVES["ppo"])
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert_same_state(pair)
    ours, theirs = (learner.engine for learner in pair)
    torch.testing.assert_close(ours.whole_weights(), theirs.whole_weights())
    ours.save(tmp_path / "ours")
    theirs.save(tmp_path / "theirs")
    for name in {file.name for file in tmp_path.glob("*/*")}:
        file, other = tmp_path / "theirs" / name, tmp_path / "ours" / name
        if file.suffix == ".safetensors":
            torch.testing.assert_close(load_file(other), load_file(file))
        else:
            assert other.read_text() == file.read_text()


@pytest.mark.isolated
@pytest.mark.parametrize("kind", HALVED)
def test_in_bfloat16_the_parts_that_learn_stay_in_float32(pair):
    learn(pair, [dpo])  # which has no clip for rounding to tip a token over
    assert {weight.dtype for weight in pair[0].engine.weights.values()} == {torch.float32}
    assert_same_state(pair, tolerance=0.1)


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["sharded-whole"])
def test_a_weight_that_only_an_idle_process_used_is_left_alone(pair):
    """Values do not pass the output layer, and what an idle process scores does."""
    learn(pair, [policy_gradient, value_loss])
    [episode, *_] = batch(pair[1].engine, 1)
    alone = Data([episode.model_copy(update={"steps": episode.steps[:1]})])
    for learner in pair:
        learner.learn(alone, [(1.0, value_loss)])
    state = pair[0].state()
    assert (state["step/lm_head.weight"], state["step/model.norm.weight"]) == (2, 4)
    assert_same_state(pair)


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["sharded", "sharded-whole"])
def test_each_resumes_from_the_state_of_the_other(pair):
    averaging = [partial(distill, teacher="average", teacher_rate=0.5), value_loss]
    learn(pair, averaging)
    states = [copy_of(learner.state()) for learner in pair]
    assert any(key.startswith("average/") for key in states[0])
    learn(pair, [dpo])
    for learner, state in zip(pair, reversed(states), strict=True):
        learner.restore(copy_of(state), 1)
        torch.testing.assert_close(learner.state(), state, rtol=0, atol=0)
    metrics, expected = learn(pair, averaging)
    assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert_same_state(pair)


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["sharded-whole"])
def test_the_state_of_another_model_is_refused_and_the_followers_go_on(pair):
    state = copy_of(pair[1].state())
    with pytest.raises(ValueError, match="has the shape"):
        pair[0].restore(state | {"weight/lm_head.weight": torch.zeros(2, 2)}, 1)
    del state["weight/lm_head.weight"]
    with pytest.raises(KeyError, match="lm_head"):
        pair[0].restore(state, 1)
    learn(pair, [policy_gradient])
    assert_same_state(pair)


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["sharded", "sharded-whole"])
def test_other_weights_stand_in_on_every_process(pair):
    def scores(engine):
        found, stamp = [], engine.stamp
        for swap in (engine.at_start, engine.on_average, engine.without_adapter):
            with swap():
                found.append(engine.scorer.logprobs(ASKED))
        assert engine.stamp == stamp  # or the same weights would be published again
        return torch.stack([*found, engine.scorer.logprobs(ASKED)])

    learn(pair, [partial(distill, teacher="average", teacher_rate=0.5), policy_gradient])
    ours, theirs = (scores(learner.engine) for learner in pair)
    torch.testing.assert_close(ours, theirs)
    assert torch.pdist(theirs[[0, 1, 3]]).min() > 1e-3


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["sharded", "sharded-whole"])
def test_a_gradient_by_the_input_leaves_none_on_the_weights(pair):
    ours, theirs = (attribute(learner.engine.scorer, ASKED[0])[1] for learner in pair)
    assert ours == pytest.approx(theirs, abs=1e-5)
    learn(pair, [policy_gradient])
    assert_same_state(pair)


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["sharded-whole"])
def test_each_process_holds_its_part_of_a_sharded_model_and_none_samples(pair):
    (engine, alone), adam, gradients = (one.engine for one in pair), pair[0]._optimiser.adam, []
    adam.register_step_pre_hook(
        lambda *_: gradients.append([w.grad for w in engine.weights.values()])
    )
    learn(pair, [policy_gradient])
    for name, gradient in zip(alone.weights, gradients[0], strict=True):
        parts = [engine.network.model.get_parameter(name).to_local(), gradient]
        parts += [adam.state[engine.weights[name]][key] for key in ("exp_avg", "exp_avg_sq")]
        assert {part.shape for part in parts} == {alone.weights[name].chunk(SIZE)[0].shape}
    with pytest.raises(InputError, match="which a sharded model cannot do"):
        engine.sampler.step()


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
    team.follow(engines(sys.argv[1], int(sys.argv[2])))
