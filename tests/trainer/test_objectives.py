from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

from perstep import Episode
from perstep.core.data import Data
from perstep.core.settings import TrainSettings
from perstep.engine.core import Engine
from perstep.models.local import LocalModel
from perstep.trainer.learner import Learner
from perstep.trainer.objectives import policy_gradient
from perstep.trainer.objectives.loss_mask import request

import tiny
from helpers import play, scripted

pytestmark = pytest.mark.usefixtures("no_float64")

GRADIENT = [(1.0, policy_gradient.policy_gradient)]


def step(action, advantage, context=(5, 6), **keys):
    return {
        "advantage": advantage,
        "tokens": {"context": context, "action": action, "version": 0},
    } | keys


def learn(engine, episodes, weighted=GRADIENT, **settings):
    learner = Learner(engine, TrainSettings(**{"learning_rate": 0} | settings))
    return learner.learn(Data(episodes), weighted)


def loss_and_gradient(engine, episodes, objective=policy_gradient.policy_gradient):
    loss, total = objective(Data(episodes), engine), 0
    for scores in engine.scorer.packs(loss.requests):
        (share := loss.share(scores)[0]).backward()
        total += share.item()
    return total, torch.cat([weight.grad.flatten() for weight in engine.weights.values()])


@pytest.mark.parametrize("pack_tokens", [1, 2048])
def test_the_update_does_not_depend_on_the_packing(pack_tokens):
    """Pitfall: the mean of two packs' means is 0 here, not 0.5."""
    short, long = [7, 8], [9, 8, 7, 6, 5, 4]
    episodes = [Episode(steps=[step(short, 1)]), Episode(steps=[step(long, -1)])]
    loss, gradient = loss_and_gradient(tiny.engine(pack_tokens=pack_tokens), episodes)
    stock = tiny.model()
    logprob = partial(tiny.stock_logprobs, stock, (5, 6))
    ((logprob(long).sum() - logprob(short).sum()) / 8).backward()
    assert loss == pytest.approx(0.5)
    assert torch.allclose(
        gradient, torch.cat([w.grad.flatten() for w in stock.parameters()]), atol=1e-6
    )


def test_steps_without_credit_and_copies_and_context_steps_enter_no_loss():
    trained = Episode(steps=[step([7, 8], 1)])
    others = [
        Episode(steps=[step([9], None), step([4], -1, train=False)]),
        Episode(steps=[step([3], -1)], parent={"episode": "e", "shared": 1}),
    ]
    alone, among = (
        loss_and_gradient(tiny.engine(), log)[1] for log in ([trained], [trained, *others])
    )
    assert torch.equal(alone, among)


def test_the_scale_of_the_rewards_does_not_matter():
    logs = ([Episode(steps=[step([7], scale), step([8], -2 * scale)])] for scale in (1, 500))
    small, large = (loss_and_gradient(tiny.engine(), log)[1] for log in logs)
    assert torch.allclose(small, large, atol=1e-6)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_never_makes_log_probs_random(tmp_path, checkpointing):
    base = tiny.model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1)
    config = LoraConfig(lora_dropout=0.1, init_lora_weights=False, fan_in_fan_out=True)
    adapted = get_peft_model(type(base).from_pretrained(tiny.save(tmp_path / "base", base)), config)
    adapted.save_pretrained(tmp_path / "adapter")
    settings = TrainSettings(
        model=str(tmp_path / "adapter"), temperature=0.7, max_tokens=5, dtype="float32"
    )
    engine = Engine.load(settings, lora_rank=8, gradient_checkpointing=checkpointing)
    env = scripted(
        ("hi", {}),
        ("more", 0, False, False, {"choices": ["go", "go left"]}),
        ("", 1, True, False, {}),
    )
    episodes = play(env, LocalModel(engine, settings), samples=4)
    for played in (step for episode in episodes for step in episode.steps):
        played.advantage, played.tokens.version = 1, None  # so the ratio uses the sampler's numbers

    requests = policy_gradient.policy_gradient(Data(episodes), engine).requests
    [first], [second] = (engine.scorer.packs(requests) for _ in range(2))
    assert torch.equal(first.logprobs, second.logprobs)
    metrics = learn(engine, episodes)
    assert metrics["logprob_gap"] < 1e-6
    assert (metrics["loss"], metrics["clip_fraction"]) == (pytest.approx(-1), 0)


def test_the_clip_binds_in_later_epochs():
    episodes = [Episode(steps=[step([7], 1), step([8], -1)])]
    assert learn(tiny.engine(), episodes, epochs=1, learning_rate=0.01)["clip_fraction"] == 0
    assert learn(tiny.engine(), episodes, epochs=3, learning_rate=0.01)["clip_fraction"] == 1


def test_kl_is_to_the_starting_policy_and_measured_before_the_first_step():
    engine, episodes = tiny.engine(), [Episode(steps=[step([7, 8], 1)])]
    weighted = [*GRADIENT, (0.1, policy_gradient.kl)]
    assert learn(engine, episodes, weighted, epochs=2, learning_rate=0.001)["kl"] == 0
    x = engine.scorer.logprobs([request(episodes[0].steps[0].tokens)])
    x -= tiny.stock_logprobs(tiny.model(), [5, 6], [7, 8]).detach()
    expected = ((-x).exp() + x - 1).mean().item()
    assert expected > 0.01
    assert learn(engine, episodes, weighted, learning_rate=0.001)["kl"] == pytest.approx(
        expected, rel=1e-3
    )


def test_the_entropy_term_raises_entropy():
    engine, episodes = tiny.engine(), [Episode(steps=[step([7], 0)])]
    weighted = [(1.0, partial(policy_gradient.entropy, explore="all"))]
    first, second = (learn(engine, episodes, weighted, learning_rate=0.001) for _ in range(2))
    assert first["loss"] == pytest.approx(
        -first["entropy"] / torch.tensor(tiny.VOCABULARY).log().item()
    )
    assert second["entropy"] > first["entropy"]


def test_a_batch_with_nothing_to_learn_changes_nothing():
    engine = tiny.engine()
    assert learn(engine, [Episode(steps=[step([7], None)])], learning_rate=1) == {}
    assert all(map(torch.equal, engine.weights.values(), tiny.model().parameters()))


def test_the_barrier_is_the_cross_entropy_from_uniform_over_the_choices():
    steps = [step([7], 0) for _ in range(3)]
    steps[0]["tokens"]["allowed"], steps[1]["tokens"]["allowed"] = [[7, 8, 9]], [[3, 7]]
    loss, _ = loss_and_gradient(tiny.engine(), [Episode(steps=steps)], policy_gradient.barrier)
    logits = tiny.model()(torch.tensor([[5, 6]])).logits[0, -1]
    each = [-logits[ids].log_softmax(-1).mean().item() for ids in ([7, 8, 9], [3, 7])]
    assert loss == pytest.approx(sum(each) / 3)


@pytest.mark.parametrize(("version", "share"), [(50, 0.5), (999, 0.1)])
def test_exploration_weakens_with_the_updates_made(version, share):
    engine, episodes = tiny.engine(), [Episode(steps=[step([7], 0)])]
    entropy = partial(policy_gradient.entropy, explore="all")
    first, _ = loss_and_gradient(engine, episodes, entropy)
    engine.set_version(version)
    assert loss_and_gradient(engine, episodes, entropy)[0] == pytest.approx(share * first)
