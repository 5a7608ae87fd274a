"""True advantages and gradients, against solutions found in other ways."""

from functools import partial

import numpy as np
import pytest
import torch

from perstep import InputError
from perstep.audit import exact, sampled
from perstep.audit.sketch import noise, slopes
from perstep.core.settings import ModelSettings, RunSettings
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.envs.frozen_lake import FrozenLake
from perstep.models.local import LocalModel
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Task

import tiny

TASK = Task("t", 3)


class Gamble:
    """Cash in what you hold, or gamble to double it. The chances need not add up."""

    def __init__(self, win=0.75, lose=0.25):
        self.win, self.lose = win, lose

    def reset(self, *, seed, options):
        return "You hold 1.", {"state": 1, "choices": ["cash", "gamble"]}

    def transitions(self, state, action):
        if action == "cash":
            return [(1, ("Done.", 0, True, False, {"outcome": state}))]
        won = f"You hold {2 * state}.", 0, False, state == 4, {"state": 2 * state}
        return [(self.win, won), (self.lose, ("Lost.", -1, True, False, {}))]


def test_values_are_those_worked_out_by_hand():
    rules = exact.rules_of(Gamble(), TASK)
    q, v = rules.solve(np.full(6, 0.5), horizon=2)
    assert v[1] == pytest.approx([0.375, 0.875, 1.875])
    assert q[0, :2] == pytest.approx([1, 0.75 * 0.875 - 0.25])
    assert rules.solve(None, horizon=3)[1][0, 0] == pytest.approx(0.75 * (0.75 * 4 - 0.25) - 0.25)


def test_bad_transitions_are_named():
    with pytest.raises(InputError, match=r"sum to 1\.25"):
        exact.rules_of(Gamble(lose=0.5), TASK)
    with pytest.raises(InputError, match="transitions raised TypeError"):
        exact.rules_of(Gamble(lose=None), TASK)


def test_odds_are_those_of_stock_transformers():
    stock = tiny.model()
    policy = LocalModel(tiny.engine(), RunSettings(temperature=0.7))
    rollouts = Rollouts(policy, FrozenLake, "lake", RunSettings(max_steps=1))
    episodes = rollouts.collect([TASK], 30, "a")
    choices = ["left", "down", "right", "up"]
    odds = policy.score_choices([(episodes[0].messages, choices)])
    assert odds.sum() == pytest.approx(1)
    for step in (episode.steps[0] for episode in episodes):
        t = step.tokens
        truth = tiny.stock_logprobs(stock, t.context, t.action, t.allowed, 0.7).sum().exp().item()
        assert odds[choices.index(step.text)] == pytest.approx(truth, abs=1e-5)


@pytest.mark.parametrize("slippery", [False, True])
@pytest.mark.slow
def test_rollouts_approach_the_exact_advantages(slippery):
    settings = RunSettings(history=0, max_steps=5, concurrency=256)
    policy, make = LocalModel(tiny.engine(), settings), partial(Paid, size=3, slippery=slippery)
    rollouts = Rollouts(policy, make, "lake", settings)
    with rollouts.snapshots():
        episodes = rollouts.collect([TASK], 3, "a")
        halves = sampled.advantages(episodes, rollouts, 160)
    rules = exact.rules_of(make(), TASK)
    truth = rules.advantages(episodes, policy.score_choices(rules.prompts), 5)
    assert np.sqrt(np.mean((halves.mean(0) - truth) ** 2)) < 0.6 * truth.std()


class Paid(FrozenLake):
    """Every tile pays its row, so that even a random policy has much to gain and lose."""

    def _result(self, tile, reward, ended):
        return super()._result(tile, tile // self.size, ended)


def test_slopes_are_the_gradient_along_each_direction(model_folder):
    engine = Engine.load(ModelSettings(model=model_folder, dtype="float32"), lora_rank=4)
    requests = [ScoreRequest((5, 6, 7), (8, 9)), ScoreRequest((5, 6), (9,), ((4, 9, 11),), 0.5)]
    before = [weight.detach().clone() for weight in engine.weights.values()]
    found = slopes(engine, requests, directions=3, seed=0).sum(0)
    assert all(map(torch.equal, before, engine.weights.values()))
    for scores in engine.scorer.packs(requests):
        scores.logprobs.sum().backward()
    along = [
        sum(
            (w.grad * n).sum()
            for w, n in zip(engine.weights.values(), noise(engine, 0, d), strict=True)
        )
        for d in range(3)
    ]
    assert found == pytest.approx(np.array(along), abs=0.03 * float(np.abs(along).max()))
