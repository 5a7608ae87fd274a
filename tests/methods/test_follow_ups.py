"""ReSpect: users' next messages as labels, and its three learners."""

import json
import math

import pytest
import torch

import perstep
from perstep.core.episode import text_of
from perstep.core.steps import signal
from perstep.trainer.objectives.bandit import bandit, bandit_loss
from perstep.trainer.run_folder import RunFolder

import tiny
from helpers import vectors
from training import recorded, settings_for

ODDS = {"Thanks": [0.9, 0.1, 0.0], "Next": [0.3, 0.6, 0.1], "Not that": [0.1, 0.1, 0.8]}


class Reader:
    max_context = None

    async def probabilities(self, prompts, choices):
        shown = [json.loads(text_of(prompt).split("\n\n")[1]) for prompt in prompts]
        return [ODDS[exchange["next_message"]] for exchange in shown]


@pytest.mark.parametrize("case", vectors("authors/respect-bandit"))
def test_the_bandit_loss_and_its_gradient_are_the_authors(case):
    logprobs = torch.tensor(case["probabilities"]).log().requires_grad_()
    logged, lengths = torch.tensor(case["logged"]).log(), torch.tensor(case["lengths"])
    good, settings = torch.tensor(case["rewards"]) > 0, settings_for("respect-bandit", bandit)
    loss = bandit_loss(logprobs, logged, lengths, good, settings["wrong_penalty"]).mean()
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], rel=1e-5)
    assert logprobs.grad.tolist() == pytest.approx(case["gradient"], rel=1e-5)


def test_the_objective_reads_logged_probabilities_and_the_choices_that_were_allowed():
    engine, stock, messages = tiny.engine(), tiny.model(), [{"role": "user", "content": "pick"}]
    context = engine.tokenizer.encode("<|im_start|>user\npick<|im_end|>\n<|im_start|>assistant\n")
    ids = {"context": context, "action": [20], "allowed": [[20, 21]], "logprobs": [math.log(0.8)]}
    steps = [{"action": "a", "human": -1, "tokens": ids}, {"action": "go", "human": 1}]
    for step in steps:
        step["feedback"] = [{"source": "human", "score": step.pop("human")}]
    loss = bandit(
        perstep.Data([perstep.Episode(messages=messages, steps=[s]) for s in steps]), engine
    )
    [scores] = engine.scorer.packs(loss.requests)
    wrong = tiny.stock_logprobs(stock, context, [20], [[20, 21]]).item()
    good = tiny.stock_logprobs(stock, context, [*engine.tokenizer.encode("go"), tiny.END])
    expected = (0.1 * math.exp(wrong) / 0.8 * wrong - good.mean().item()) / 2
    assert loss.share(scores)[0].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("method", "used"), [("respect", 1), ("respect-kto", 2), ("respect-bandit", 2)]
)
def test_each_learner_goes_by_the_reactions_and_not_by_the_outcome(
    method, used, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("perstep.pipeline.slots.open_model", lambda _: Reader())
    steps = [{"action": f"reply {n}", "observation": said} for n, said in enumerate(ODDS)]
    chats = ([{"role": "user", "content": f"Hi {n}"}] for n in range(5))
    log = [perstep.Episode(messages=m, steps=steps, outcome=1) for m in chats]
    perstep.write(log, tmp_path / "log.jsonl")
    summary = perstep.train(
        data=tmp_path / "log.jsonl",
        model=model_folder,
        method=method,
        judge_model="reader",
        out=tmp_path / "run",
        updates=1,
        tasks=2,
        learning_rate=0.003,
    )
    folder = RunFolder(tmp_path / "run")
    [row], data = folder.rows(), recorded(folder)
    assert [signal(step, "retrospection") for step in data.episodes[0].steps] == [1, 0, -1]
    assert [e.step_weights for e in data.examples] == [[1, 0, 0]] * 2 * (method == "respect")
    assert row["examples"] == 2 * used
    assert summary.after.loss < summary.before.loss
