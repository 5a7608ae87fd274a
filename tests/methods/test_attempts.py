"""Attempts after feedback teach the first attempt: RLTF, didactic training and regeneration."""

import json

import pytest
import torch

import perstep
from perstep.core.episode import text_of
from perstep.methods.regenerate import improvements
from perstep.methods.rltf import second_attempts
from perstep.trainer.objectives.policy_gradient import policy_gradient
from perstep.trainer.run_folder import RunFolder
from perstep.transforms.critiques import CRITICISE

import tiny
from helpers import advantages, near
from training import recorded, sides_of

HINT = "Mind the zebra."
CHECK = f"""
def check(reply):
    return (1.0, "Fine.") if len(reply) % 2 else (0.0, {HINT!r})
"""


def tried(*scores, **tokens):
    steps = [
        {
            "action": f"attempt {turn}",
            "observation": HINT,
            "turn_score": score,
            "tokens": {"context": [5, 6] + [9] * turn, "action": [20 + turn, 30, 40]} | tokens,
        }
        for turn, score in enumerate(scores)
    ]
    messages = [{"role": "user", "content": "Solve it."}]
    return perstep.Episode(task="t", messages=messages, steps=steps, outcome=scores[-1])


def test_returns_are_discounted_by_a_tenth_and_centred_by_attempt():
    got = advantages([tried(1), tried(0, 1), tried(0.5, 0)], "rltf")
    mean = (1 + 0.1 + 0.5) / 3
    assert got == near([[1 - mean], [0.1 - mean, 0.5], [0.5 - mean, -0.5]])


def test_a_retry_is_measured_against_first_attempts_so_equal_retries_still_teach():
    played = [tried(1), tried(0, 1), tried(0, 1), tried(0, 1)]
    batch, _ = second_attempts(played, tiny.engine(), min_logprob=-100)
    assert batch[:4] == played
    assert [step.advantage for e in batch[4:] for step in e.steps] == pytest.approx([0.075] * 3)
    assert not any(HINT in e.model_dump_json() for e in batch[4:])


@pytest.mark.parametrize("allowed", [None, [[21, 22], [30], [40, 41, 42]]])
def test_a_retrys_gradient_is_that_of_its_likely_tokens_under_the_first_prompt(allowed):
    engine, stock = tiny.engine(), tiny.model()
    truth = tiny.stock_logprobs(stock, [5, 6], [21, 30, 40], allowed, temperature=0.7)
    floor = truth.min().item() + 1e-3
    played = [tried(0, 1, allowed=allowed, temperature=0.7), tried(0.5)]
    batch, counts = second_attempts(played, engine, min_logprob=floor)
    assert batch[-1].steps[0].tokens.logprobs == pytest.approx(truth.tolist(), abs=1e-5)
    assert counts == {"unlikely_tokens": 1}

    loss = policy_gradient(perstep.Data(batch), engine, normalize_advantages=False)
    [scores] = engine.scorer.packs(loss.requests)
    loss.share(scores)[0].backward()
    (-0.1 * 0.75 * truth[truth >= floor].sum() / (2 if allowed else 3)).backward()
    ours = engine.network.model.lm_head.weight.grad
    torch.testing.assert_close(ours, stock.lm_head.weight.grad, atol=1e-6, rtol=1e-3)


def test_only_an_attempt_that_improved_is_preferred():
    [pair] = improvements([tried(0.2, 0.1, 0.6), tried(0, 0), tried(1)]).pairs
    assert [[s.text for s in side.steps] for side in sides_of([pair])] == [
        ["attempt 2"],
        ["attempt 1"],
    ]
    assert HINT not in pair.chosen.model_dump_json() + pair.rejected.model_dump_json()


def test_steps_that_are_no_attempts_are_refused():
    with pytest.raises(perstep.InputError, match="--env retry"):
        improvements([perstep.Episode(steps=[{"action": "up"}, {"action": "left"}], outcome=1)])


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("perstep.trainer.report.plot", lambda *_: None)
    (tmp_path / "check.py").write_text(CHECK)
    (tmp_path / "tasks.json").write_text(json.dumps([{"prompt": f"Pick {n}"} for n in range(5)]))
    env = {"name": "retry", "data": tmp_path / "tasks.json", "check": f"{tmp_path}/check.py:check"}
    small = {"updates": 1, "tasks": 3, "samples": 4, "max_tokens": 4, "eval_episodes": 1}

    def train(method):
        perstep.train(env=env, model=model_folder, method=method, out=tmp_path / "run", **small)
        [row] = RunFolder(tmp_path / "run").rows()
        assert row["grad_norm"] > 0
        return recorded(RunFolder(tmp_path / "run")), row

    return train


def spelt(step):
    return tiny.tokenizer().decode(step.tokens.context)


def test_rltf_learns_each_retry_from_a_context_with_no_feedback(train):
    data, row = train("rltf")
    played, added = ([e for e in data.episodes if bool(e.parent) == side] for side in (False, True))
    retries = [step for e in played for step in e.steps[1:]]
    taught = [step for e in added for step in e.steps]
    assert retries
    assert [step.tokens.action for step in taught] == [step.tokens.action for step in retries]
    assert all(HINT in spelt(step) for step in retries)
    assert {spelt(step) for step in taught} <= {spelt(e.steps[0]) for e in played}
    assert row["clip_fraction"] == 0


@pytest.mark.parametrize("method", ["rltf-fm", "didactic"])
def test_the_feedback_that_was_shown_becomes_a_target(train, method):
    data, row = train(method)
    assert len(data.examples) == sum(len(e.steps) - 1 for e in data.episodes) > 0
    for example in data.examples:
        reply, critique = example.episode.steps
        assert (text_of(reply.observation), critique.text) == (CRITICISE, HINT)
        assert example.step_weights == [0, 1]
    assert row["nll"] > 0
    assert any(step.advantage for e in data.episodes for step in e.steps)


def test_regeneration_opens_each_retry_with_the_feedback_and_pairs_those_that_improved(train):
    data, row = train("regenerate")
    for first, *retries in (e.steps for e in data.episodes):
        assert "<feedback>" not in spelt(first)
        assert all(spelt(s).endswith(f"assistant\n<feedback>{HINT}</feedback>\n") for s in retries)
        assert not any(HINT in step.text for step in retries)
    mended = sum(e.success and len(e.steps) > 1 for e in data.episodes)
    assert len(data.pairs) == row["examples"] == mended > 0
