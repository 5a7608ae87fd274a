"""GraphGPO, GAGPO and POISE, on numbers that were worked out by hand."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import perstep
from perstep.core.settings import ModelSettings
from perstep.engine.core import Engine
from perstep.methods.poise import PROBE, hidden_probe

from helpers import advantages, episode, near


def test_graphgpo_scores_a_step_by_the_shortest_way_on_in_any_episode():
    """From s, the steps lead to distances 0, 1 and 2. The last is known only through another's."""
    log = [episode(1, "s"), episode(1, "sab"), episode(0, "sb"), episode(0, "sx")]
    got = advantages(log, "graphgpo", mode="mean_norm")
    scores = np.array([10, 0.1, 1, 10 * 0.1**3])  # x has no way on: the largest distance plus 1
    firsts = np.array([0.5, 0.5, -0.5, -0.5]) + scores - scores.mean()
    assert [row[0] for row in got] == pytest.approx(firsts)
    assert (got[1][2], got[2][1]) == pytest.approx((0.5 + 9.99 / 2, -0.5 - 9.99 / 2))


def test_graphgpo_knows_where_a_truncated_episode_stood():
    won = [{"state": "s", "observation": "at a"}, {"state": "a", "observation": "out"}]
    log = [
        {"group": "g", "outcome": 1, "steps": won},
        {"group": "g", "outcome": 0, "steps": won[:1]},
    ]
    assert advantages(log, "graphgpo", mode="mean_norm") == near([[0.5, 0.5], [-0.5]])


def test_graphgpo_without_a_success_is_grpo():
    log = [episode(0.5, "sab"), episode(0, "sb"), episode(0.2, "sa")]
    assert advantages(log, "graphgpo") == near(advantages(log, "grpo"))


def test_gagpo_runs_gae_on_the_mean_return_from_each_state():
    """V(a) = 1/2, V(b) = 0 and V(s) = 1/6. The errors are (1/12, ±1/2) and (-1/6, 0)."""
    log = [episode(1, "sa"), episode(0, "sa"), episode(0, "sb")]
    raw = np.array([[1 / 12 + 0.125, 0.5], [1 / 12 - 0.125, -0.5], [-1 / 6, 0]])
    assert advantages(log, "gagpo", gamma=0.5, lam=0.5) == near(raw / raw.std(), 1e-5)


def test_poise_takes_its_baseline_from_the_other_episodes():
    said = [[{"source": PROBE, "kind": "value", "score": v}] for v in (0.9, 0.2, 0.4)]
    log = [episode(r, feedback=own) for r, own in zip((1, 0, 0), said, strict=True)]
    assert advantages(log, "poise") == near([[0.7], [-0.65], [-0.55]])


def test_hidden_states_are_those_of_transformers(model_folder):
    sequences = [(5, 6, 7, 8), (5, 6), (9, 6, 7), (5, 6)]
    got = Engine.load(ModelSettings(model=model_folder, dtype="float32")).scorer.hidden_states(
        sequences
    )
    stock = AutoModelForCausalLM.from_pretrained(model_folder).model
    expected = [stock(torch.tensor([ids])).last_hidden_state[0, -1] for ids in sequences]
    torch.testing.assert_close(got, torch.stack(expected), atol=1e-5, rtol=1e-5)


def test_the_probe_learns_which_tasks_are_easy_from_earlier_updates(model_folder):
    engine, memory = Engine.load(ModelSettings(model=model_folder, dtype="float32")), {}

    def tries(outcomes):
        return [
            perstep.Episode(
                group=task,
                outcome=outcomes[task % 2],
                steps=[{"tokens": {"context": [9 + task, 5 + task % 2], "action": [7 + sample]}}],
            )
            for task in range(8)
            for sample in range(2)
        ]

    first = [said.score for _, said in hidden_probe(tries((0, 1)), engine, memory)]
    assert first == [0, 0, 1, 1] * 4
    later = [said.score for _, said in hidden_probe(tries((5, 5)), engine, memory)]
    assert later == pytest.approx(first, abs=0.1)
