"""Attempts after feedback teach the first attempt: RLTF, didactic training and regeneration."""

import json
from types import SimpleNamespace

import pytest
import torch

import perstep
from perstep.core.episode import text_of
from perstep.examples.help_desk import COMPLAINT, Redial
from perstep.methods import reves
from perstep.methods.regenerate import routed
from perstep.methods.rltf import second_attempts
from perstep.pipeline.recipe_files import find
from perstep.trainer.objectives.policy_gradient import policy_gradient
from perstep.trainer.run_folder import RunFolder
from perstep.transforms.critiques import CRITICISE

import tiny
from helpers import advantages, near, vectors
from training import recorded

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


def test_steps_that_are_no_attempts_are_refused():
    with pytest.raises(perstep.InputError, match="--env retry"):
        routed([[perstep.Episode(steps=[{"action": "up"}], outcome=1)]], None, 0)


@pytest.fixture
def train(model_folder, tmp_path):
    (tmp_path / "check.py").write_text(CHECK)
    (tmp_path / "tasks.json").write_text(json.dumps([{"prompt": f"Pick {n}"} for n in range(5)]))
    env = {"name": "retry", "data": tmp_path / "tasks.json", "check": f"{tmp_path}/check.py:check"}
    small = {"updates": 1, "tasks": 3, "samples": 4, "max_tokens": 4, "eval_episodes": 1}

    def train(method, **given):
        perstep.train(
            env=env, model=model_folder, method=method, out=tmp_path / "run", **small | given
        )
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


def test_regeneration_opens_the_replies_of_a_failed_group_with_the_feedback(train):
    data, row = train("regenerate", tasks=12, samples=2)
    assert {len(episode.steps) for episode in data.episodes} == {1}
    again = [e.steps[0] for e in data.episodes if "regenerated" in e.id]
    assert again
    assert all(spelt(s).endswith(f"assistant\n<feedback>{HINT}</feedback>\n") for s in again)
    assert all(step.advantage and HINT not in step.text for step in again)
    assert sum("<feedback>" in spelt(e.steps[0]) for e in data.episodes) == len(again)
    mended = row["regenerated_failed_groups"] - row["regenerated_still_failed"]
    assert len(again) + len(data.pairs) == 2 * mended


def test_among_choices_the_feedback_of_a_regeneration_is_advice(model_folder, tmp_path):
    small = {"updates": 1, "tasks": 8, "samples": 2, "eval_episodes": 1}
    perstep.train(env=Redial, model=model_folder, method="regenerate", out=tmp_path, **small)
    again = [e for e in recorded(RunFolder(tmp_path)).episodes if "regenerated" in e.id]
    assert again
    assert all(COMPLAINT in spelt(episode.steps[0]) for episode in again)


def test_groups_are_routed_to_grpo_or_dpo_as_by_the_authors_of_mulferl():
    for case in vectors("authors/regenerate"):

        def group(task, number, scores=case["scores"]):
            own = enumerate(scores[task][number])
            steps = ({"action": f"{task}.{number}.{n}", "turn_score": score} for n, score in own)
            return [perstep.Episode(task=str(task), steps=[step]) for step in steps]

        def redraw(failed, number):
            return [group(int(first[0].task), number) for first, _ in failed]

        data, _ = routed([group(task, 0) for task in range(len(case["scores"]))], redraw, 2)
        assert sorted(episode.steps[0].text for episode in data.episodes) == case["reinforced"]
        pairs = [[pair.chosen.steps[0].text, pair.rejected.steps[0].text] for pair in data.pairs]
        assert sorted(pairs) == case["pairs"]


def test_rltf_gives_the_advantages_of_its_authors(monkeypatch):
    for case in vectors("authors/rltf"):
        log = [tried(*scores) for scores in case["scores"]]
        assert advantages(log, "rltf") == near(case["advantages"], 1e-5)
        logprobs = [case["logprobs"]] * len(case["distilled"])
        monkeypatch.setattr("perstep.methods.rltf._logprobs", lambda *_, own=logprobs: own)
        batch, _ = second_attempts(
            log, SimpleNamespace(version=0), **find("rltf").stages[1].arguments
        )
        distilled = [episode.steps[0].tokens.advantages for episode in batch[len(log) :]]
        assert distilled == near(case["distilled"], 1e-5)


def test_reves_revises_and_checks_the_attempts_that_its_authors_do():
    engine = tiny.engine()
    for case in vectors("authors/reves"):
        episode, told = tried(*case["scores"]), []
        episode.id, episode.seed, episode.success = "e", 0, bool(episode.outcome)

        def branch(points, *_, told=told, **__):
            told += [point.advice for point in points]
            return [tried(0) for _ in points]

        made, _ = reves.near_misses([episode], engine, SimpleNamespace(branch=branch), branches=1)
        assert [int(text.split("attempt ")[1][0]) for text in told] == case["revised"]
        checks = [e for e in made if "checked" in (e.group or "")]
        truths = [[int(e.group[-1]), e.outcome == (e.steps[0].text == "Yes")] for e in checks]
        assert truths == case["checked"]


def test_an_update_in_which_every_regeneration_fails_trains_on_nothing():
    data, counts = routed([[tried(0), tried(0)]], lambda failed, _: [[tried(0), tried(0)]], 2)
    assert (data.episodes, data.pairs, counts["still_failed"]) == ([], [], 1)
