"""The value head, against stock `transformers` and against a game's exact values."""

from functools import partial
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import perstep
from perstep import Episode
from perstep.core.data import Data
from perstep.core.episode import text_of
from perstep.core.errors import InputError
from perstep.core.settings import TrainSettings
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest, ValueRequest
from perstep.judges.feedback import add_feedback
from perstep.judges.value_head import value
from perstep.trainer import checkpoints
from perstep.trainer.learner import Learner
from perstep.trainer.objectives import formulas, policy_gradient, value_head
from perstep.trainer.run_folder import RunFolder

import games
import tiny
from helpers import ROOT

pytestmark = pytest.mark.usefixtures("no_float64")


@pytest.fixture(scope="module")
def echo(model_folder):
    game = {"env": f"{ROOT / 'tests' / 'games.py'}:Echo", "model": model_folder, "method": "ppo"}
    game |= {"eval_every": 100, "checkpoint_every": 100}
    return game | {"tasks": 8, "learning_rate": 0.003, "dtype": "float32", "eval_episodes": 60}


def with_a_head(model, **settings):
    engine = tiny.engine(model, **settings)
    engine.network.value_head.weight.data = torch.linspace(-3, 4, 33)
    return engine


def stock_values(stock, head, context, action):
    hidden = stock.base_model(torch.tensor([[*context, *action]]), use_cache=False)[0][0]
    hidden = hidden[len(context) - 1 : -1]
    centred = hidden - hidden.mean(1, keepdim=True)
    return (centred / centred.square().mean(1, keepdim=True).sqrt() * head[1:]).mean(1) + head[0]


def conversation(**keys):
    pairs = [([5, 6], [7, 8]), ([5, 6, 7, 8, 3], [9])]
    steps = [{"tokens": {"context": c, "action": a, "version": 0}} for c, a in pairs]
    return Episode(steps=steps, outcome=1, **keys)


def judged(engine, episodes, **settings):
    return add_feedback(episodes, partial(value, engine=engine, **settings), "value")[0]


@pytest.mark.parametrize("budget", [1, 2048])
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), tiny.FLAT["opt"]])
def test_values_and_their_gradients_equal_stock_transformers(kind, changes, budget):
    engine = with_a_head(tiny.model(kind, **changes), pack_tokens=budget)
    stock, head = tiny.model(kind, **changes), engine.network.value_head.weight
    first, last = ValueRequest((5, 6), (7, 8, 9)), ValueRequest((5, 6, 7, 3, 3), (4,))
    requests = [first, ScoreRequest((5, 6), (7, 9)), last]
    expected = torch.cat(
        [
            stock_values(stock, head.detach(), *first[:2]),
            tiny.stock_logprobs(stock, (5, 6), (7, 9)),
            stock_values(stock, head.detach(), *last[:2]),
        ]
    )
    expected.square().sum().backward()
    for scores in engine.scorer.packs(requests):
        assert torch.allclose(scores.values + scores.logprobs, expected[scores.places], atol=1e-4)
        (scores.values + scores.logprobs).square().sum().backward()
    for ours, theirs in zip(engine.weights.values(), stock.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-3 * theirs.grad.norm()


def test_the_judge_gives_the_value_after_each_step_and_the_start_on_the_episode():
    engine = with_a_head(tiny.model())
    expected = partial(stock_values, tiny.model(), engine.network.value_head.weight.detach())
    start, middle = expected([5, 6], [7, 8]).tolist(), expected([5, 6, 7, 8, 3], [9]).tolist()
    [episode] = judged(engine, [conversation()])
    scores = [[(f.kind, f.score) for f in x.feedback] for x in (episode, *episode.steps)]
    near = partial(pytest.approx, abs=1e-4)
    assert scores == [[("value", near(start[0]))], [("value", near(middle[0]))], []]
    [episode] = judged(engine, [conversation()], value_level="token")
    assert [s.feedback[0].meta["values"] for s in episode.steps] == [near(start), near(middle)]


def test_the_value_loss_is_clipped_only_where_that_is_worse():
    values = torch.tensor([0.1, 0.9, -0.9, 3.0], requires_grad=True)
    loss, clipped = formulas.value_loss(values, torch.zeros(4), torch.ones(4), 0.5)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.405, 0.125, 1.805, 2.0])
    assert values.grad.tolist() == pytest.approx([-0.9, 0, -1.9, 2.0])
    assert clipped.tolist() == [False, True, False, False]


def test_the_head_has_its_own_rate_learns_unwhitened_targets_and_costs_no_tokens():
    engine, plain = tiny.engine(), tiny.engine()
    lost = conversation().model_copy(update={"outcome": 3})
    episodes = perstep.assign_credit(judged(tiny.engine(), [conversation(), lost]), "ppo")
    weighted = [(1.0, policy_gradient.policy_gradient)]
    settings = TrainSettings(learning_rate=0)
    alone = Learner(plain, settings).learn(Data(episodes), weighted)
    weighted.append((1.0, partial(value_head.value_loss, head_learning_rate=0.25)))
    metrics = Learner(engine, settings).learn(Data(episodes), weighted)
    assert metrics["value_loss"] == pytest.approx((1**2 + 3**2) / 4)
    assert engine.network.value_head.weight[0].item() == pytest.approx(0.25)
    assert all(map(torch.equal, engine.weights.values(), tiny.model().parameters()))
    assert (engine.computed, metrics["entropy"]) == (plain.computed, alone["entropy"])


def test_the_critic_does_not_depend_on_the_packing():
    other = Episode(steps=[{"tokens": {"context": [4, 3, 9], "action": [7]}}], outcome=-1)
    weighted = [
        (1.0, partial(policy_gradient.policy_gradient, ratio="turn")),
        (1.0, value_head.value_loss),
    ]
    values = []
    for engine in (tiny.engine(pack_tokens=1), tiny.engine()):
        episodes = perstep.assign_credit(judged(engine, [conversation(), other]), "ppo")
        Learner(engine, TrainSettings(learning_rate=1e-4, epochs=3)).learn(Data(episodes), weighted)
        values.append([e.feedback[0].score for e in judged(engine, episodes)])
    assert values[0] == pytest.approx(values[1], abs=1e-4)
    assert values[0][0] > 0 > values[0][1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "value_target"),
        ({"value_level": "token"}, "needs whiten = false"),
        ({"value_level": "token", "whiten": False}, "needs an estimator over tokens"),
    ],
)
def test_the_value_loss_says_what_it_lacks(settings, message):
    episodes = perstep.assign_credit([conversation()], "grpo")
    with pytest.raises(InputError, match=message):
        value_head.value_loss(Data(episodes), tiny.engine(), **settings)


class ToldEcho(games.Echo):
    """Says how the first word went. Without that the value is a parity, hard for a tiny model."""

    def step(self, action):
        word, *rest = super().step(action)
        return f"{word} {'yes' if self.right else 'no'}", *rest


def exact_values(stock, episodes):
    """Echo's values under a policy, by context. The second word is hidden at the start."""
    steps = [(e.messages[-1]["content"], e.steps[0], e.steps[1]) for e in episodes]
    said = {step.text: step.tokens for _, step, _ in steps}

    def chance(word, tokens):
        right = said[word]
        return tiny.stock_logprobs(stock, tokens.context, right.action, right.allowed).sum().exp()

    later = {(word, a.text, text_of(a.observation).split()[0]): b for word, a, b in steps}
    assert len(later) == 8
    values = {
        key: ((key[0] == key[1]) + chance(key[2], step.tokens).item()) / 2
        for key, step in later.items()
    }
    exact = {tuple(later[key].tokens.context): value for key, value in values.items()}
    for word, first in {word: step.tokens for word, step, _ in steps}.items():
        paths = [chance(k[1], first).item() * v / 2 for k, v in values.items() if k[0] == word]
        exact[tuple(first.context)] = sum(paths)
    return exact


@pytest.mark.slow
def test_the_critic_approaches_the_exact_values(echo, tmp_path):
    only_the_critic = {"env": ToldEcho, "policy_gradient": 0, "entropy": 0, "barrier": 0}
    perstep.train(**echo | only_the_critic, updates=60, samples=8, out=tmp_path)
    stock = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    exact = exact_values(stock, perstep.read(RunFolder(tmp_path).held_out(0)))
    settings = TrainSettings(model=echo["model"], dtype="float32", learning_rate=0)
    engine = Engine.load(settings, settings.lora_rank)
    checkpoints.restore(RunFolder(tmp_path).checkpoint, {"policy": Learner(engine, settings)})
    learned = engine.scorer.values([ValueRequest(context, (0,)) for context in exact])
    truth = torch.tensor(list(exact.values()))
    assert (learned - truth).square().mean().sqrt() < truth.std(correction=0) / 2


@pytest.mark.slow
def test_ppo_learns_and_its_adapter_is_stock_peft(echo, tmp_path):
    summary = perstep.train(**echo, updates=25, out=tmp_path)
    assert summary.after.interval[0] > summary.before.interval[1]
    assert all(
        "lora_" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors")
    )
    stock = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tokens = perstep.read(RunFolder(tmp_path).held_out(25))[0].steps[1].tokens
    expected = tiny.stock_logprobs(stock, tokens.context, tokens.action, tokens.allowed)
    assert tokens.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_resumed_critic_is_the_same_to_the_bit(echo, tmp_path):
    small = echo | {"tasks": 2, "eval_episodes": 2, "epochs": 2}
    perstep.train(**small, updates=4, out=tmp_path / "whole")
    perstep.train(**small, updates=2, out=tmp_path / "halves")
    perstep.train(updates=4, out=tmp_path / "halves", resume=True)
    whole, halves = (load_file(RunFolder(tmp_path / n).checkpoint) for n in ("whole", "halves"))
    assert whole["weight/value_head"].all()
    assert whole.keys() == halves.keys()
    assert all(torch.equal(whole[name], halves[name]) for name in whole)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gae-token", "bilevel-gae"])
def test_values_for_each_token_train(echo, tmp_path, method):
    free = {"env.free": True, "max_tokens": 3, "eval_episodes": 2, "tasks": 4, "updates": 8}
    perstep.train(**echo | free | {"method": method}, out=tmp_path)
    errors = [row["value_loss"] for row in RunFolder(tmp_path).rows()]
    assert fmean(errors[-3:]) < 0.7 * errors[0]


@pytest.mark.parametrize("method", ["gspo", "cispo", "st-ppo", "odysseus"])
def test_each_recipe_trains_for_several_epochs(echo, tmp_path, method):
    short = {"method": method, "updates": 1, "epochs": 3, "eval_episodes": 2, "clip_high": 0.001}
    perstep.train(**echo | short, out=tmp_path)
    [row] = RunFolder(tmp_path).rows()
    assert row["grad_norm"] > 0
    assert row["clip_fraction"] > 0
