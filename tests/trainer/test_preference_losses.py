"""Likelihood, DPO and KTO for a policy: against the authors' numbers, TRL, and stock models."""

from functools import partial

import numpy as np
import pytest
import torch

from perstep import Episode, InputError
from perstep.core.data import Data, PreferencePair, SFTExample
from perstep.core.excerpts import excerpt, with_action
from perstep.formats.training_data import from_log, to_log
from perstep.trainer.learner import minibatches
from perstep.trainer.objectives.dpo import dpo, weighted_dpo
from perstep.trainer.objectives.kto import kto, outcome_kto
from perstep.trainer.objectives.preference_formulas import unpaired_loss
from perstep.trainer.objectives.sft import likelihood

import tiny
from helpers import vectors
from learning import assert_same, gradient, moved, of_stock, on_table, said, stock_of

pytestmark = pytest.mark.usefixtures("no_float64")

ROWS = [
    ("pick one", "go left", "go right up"),
    ("the room is at 30 degrees", "cool the room", "heat"),
    ("hole or goal", "goal", "the hole is the answer"),
    ("a number", "one", "none"),
]
step_dpo = partial(dpo, pair_level="step")


def prompt(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def stock_nll(model, question, answer):
    ids = tiny.tokenizer().encode
    return -tiny.stock_logprobs(model, ids(prompt(question)), [*ids(answer), tiny.END])


def by_trl(name, learner, rows, tmp_path, **settings):
    """Return the loss and gradient of one batch in TRL's own trainer."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    config = getattr(trl, f"{name}Config")(
        output_dir=tmp_path, per_device_train_batch_size=len(rows), **plain | settings
    )
    trainer = getattr(trl, f"{name}Trainer")(
        model=stock_of(learner),
        ref_model=tiny.model(),
        args=config,
        processing_class=tiny.tokenizer(),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    return of_stock(trainer.model, trainer.compute_loss(trainer.model, batch))


@pytest.mark.parametrize("variant", ["sigmoid", "ipo"])
def test_dpo_equals_trl_on_one_batch(model_folder, tmp_path, variant):
    learner = moved(model_folder)
    log = [said(question, worse, edit=better) for question, better, worse in ROWS]
    rows = [{"prompt": prompt(q), "chosen": a, "rejected": b} for q, a, b in ROWS]
    ours = gradient(learner, Data(log), partial(step_dpo, beta=0.3, dpo_variant=variant))
    assert_same(ours, by_trl("DPO", learner, rows, tmp_path, beta=0.3, loss_type=[variant]))


def test_kto_equals_trl_on_one_batch(model_folder, tmp_path):
    learner, labels = moved(model_folder), [True, False, False, True]
    for _ in range(3):  # make all these replies likelier, so that the reference point is above 0
        asked = [SFTExample(said(q, a)) for q, *_ in ROWS for _, a, _ in ROWS]
        learner.learn(Data(examples=asked), [(1.0, likelihood)])
    rated = [(q, a, good) for (q, a, _), good in zip(ROWS, labels, strict=True)]
    met = np.random.default_rng(42).permutation(4)  # TRL shuffles once, and then takes neighbours
    log = [said(q, a, score=2 * good - 1) for q, a, good in rated]
    rows = [{"prompt": prompt(q), "completion": a, "label": good} for q, a, good in rated]
    rows = [rows[n] for n in met.argsort()]
    theirs = by_trl("KTO", learner, rows, tmp_path, beta=0.3, undesirable_weight=1.5)
    assert_same(gradient(learner, Data(log), partial(kto, beta=0.3, bad_weight=1.5)), theirs)
    ended = [e.model_copy(update={"success": good}) for e, good in zip(log, labels, strict=True)]
    assert_same(
        gradient(learner, Data(ended), partial(outcome_kto, beta=0.3, bad_weight=1.5)), theirs
    )
    alone = [e.model_copy(update={"task": "one"}) for e in log]  # no reference point can be had
    loss, _ = gradient(learner, Data(alone), partial(kto, beta=0.3, bad_weight=1.5))
    assert loss != pytest.approx(theirs[0])


def test_kto_matches_the_vectors():
    for case in vectors("learning/kto_loss"):
        given = {key: torch.tensor(x, dtype=torch.float64) for key, x in case["inputs"].items()}
        logprobs, params = given["logps"].requires_grad_(), case["params"]
        ratios = ((logprobs - given["ref_logps"]) * given["mask"]).sum(1)
        level = (given["mismatched_logp_sums"] - given["mismatched_ref_logp_sums"]).mean()
        weights = params["beta"], params["desirable_weight"], params["undesirable_weight"]
        (
            loss := unpaired_loss(ratios, given["desirable"].bool(), level, *weights).mean()
        ).backward()
        assert loss.item() == pytest.approx(case["expected"]["loss"], abs=1e-8), case["name"]
        np.testing.assert_allclose(logprobs.grad, case["expected"]["grad_logps"], atol=1e-8)


def test_full_step_dpo_matches_the_vectors(monkeypatch):
    for case in vectors("learning/full_step_dpo"):
        given, masks = case["inputs"], np.array(case["inputs"]["mask"], bool)
        columns = [given[key] for key in ("logps", "ref_logps", "token_step_rewards")]
        rows = [[np.array(c[n])[mask] for c in columns] for n, mask in enumerate(masks)]
        episodes = [
            Episode(task="t", outcome=outcome, steps=[{"step_score": r} for r in row[2]])
            for row, outcome in zip(rows, given["response_rewards"], strict=True)
        ]
        settings = {"beta": case["params"]["beta"], "focus": case["params"]["step_reward_scale"]}
        loss, slope = on_table(monkeypatch, weighted_dpo, episodes, rows, **settings)
        assert loss == pytest.approx(case["expected"]["loss"], abs=1e-8), case["name"]
        assert slope == pytest.approx(np.array(case["expected"]["grad_logps"])[masks], abs=1e-8)


@pytest.mark.parametrize("mean", ["token", "example"])
def test_likelihood_weighs_the_examples_and_reads_no_episode(model_folder, mean):
    learner = moved(model_folder)
    examples = [SFTExample(said(q, a), w) for (q, a, _), w in zip(ROWS, [1, 2.5, 0], strict=False)]
    data = Data([said("a", "b")], examples)
    ours = gradient(learner, data, partial(likelihood, likelihood_mean=mean))
    model = stock_of(learner)
    first, second = (stock_nll(model, *row[:2]) for row in ROWS[:2])
    by_token = (first.sum() + 2.5 * second.sum()) / (len(first) + len(second))
    by_example = (first.mean() + 2.5 * second.mean()) / 2
    assert_same(ours, of_stock(model, by_token if mean == "token" else by_example))


def test_a_reply_that_was_cut_short_is_not_taught_to_end(model_folder):
    engine, whole = moved(model_folder).engine, said("a", "go left")
    cut = whole.model_copy(deep=True)
    cut.steps[0].meta["cut"] = True
    losses = (likelihood(Data(examples=[SFTExample(e)]), engine) for e in (whole, cut))
    assert [loss.requests[0].action[-1] == tiny.END for loss in losses] == [True, False]


def test_a_pair_equals_the_edit_and_has_its_own_label_smoothing(model_folder):
    learner, episode = moved(model_folder), said("pick one", "go right")
    edited = Data([said("pick one", "go right", edit="go left")])
    sides = with_action(episode, 0, "go left"), excerpt(episode)
    for smoothing in (0.0, 0.2):
        paired = Data(pairs=[PreferencePair(*sides, smoothing)])
        assert_same(
            gradient(learner, paired, partial(dpo, pair_level="marked")),
            gradient(learner, edited, partial(step_dpo, label_smoothing=smoothing)),
        )
    with pytest.raises(InputError, match="lost a side"):
        from_log(list(to_log(paired))[:1])


def test_pitfall_21_a_long_side_never_empties_the_other(model_folder, caplog):
    """A pair keeps both sides whole after one prompt, or is dropped and counted."""
    engine = moved(model_folder, max_context=48).engine
    log = [said("a", "no " * 60, edit="yes"), said("cat " * 60, "no no", edit="yes")]
    loss = step_dpo(Data(log), engine)
    chosen, rejected = loss.requests
    assert chosen.context == rejected.context
    assert [engine.tokenizer.decode(r.action[:-1]) for r in loss.requests] == ["yes", "no no"]
    assert loss.counts == {"examples": 1, "too_long": 1, "windowed": 1}
    assert "left out" in caplog.text


@pytest.mark.parametrize("objective", [step_dpo, kto, likelihood])
def test_the_gradient_does_not_depend_on_the_packing(model_folder, objective):
    log = [said(question, worse, edit=better) for question, better, worse in ROWS]
    data = Data(log, list(map(SFTExample, log)))
    whole, cut = (moved(model_folder, pack_tokens=n) for n in (2048, 1))
    assert_same(gradient(cut, data, objective), gradient(whole, data, objective))
    assert cut.engine.scorer.computed > whole.engine.scorer.computed


def test_a_long_context_is_computed_once_for_the_policy_and_once_for_the_reference(model_folder):
    learner = moved(model_folder, pack_tokens=64)
    log = [said(f"{word} " * 200, "go up", edit="go down") for word in ("left", "right", "up")]
    requests = step_dpo(Data(log), learner.engine).requests
    contexts = sum(len(request.context) for request in requests) / 2
    learner.engine.scorer.computed = 0
    gradient(learner, Data(log), step_dpo)
    assert learner.engine.scorer.computed < 2.05 * contexts


def test_the_latest_reference_is_where_the_round_began(model_folder):
    log = [said(question, worse, edit=better) for question, better, worse in ROWS]
    learner = moved(model_folder, minibatches=2)
    objectives = [(1.0, partial(step_dpo, reference="latest"))]
    metrics = learner.learn(Data(log), objectives)
    assert metrics["examples"] == 4
    assert learner._optimiser.adam.state_dict()["state"][0]["step"] == 2
    assert 1e-5 < abs(metrics["loss"] - np.log(2)) < 0.1  # log 2 at the first step alone
    assert learner.measure(Data(log), objectives)["loss"] == pytest.approx(np.log(2))


def test_minibatches_keep_each_task_whole():
    data = Data([said("q", "a", task) for task in "abcab"])
    assert [[e.task for e in part.episodes] for part in minibatches(data, 2)] == [[*"aac"], [*"bb"]]
    assert len(minibatches(data, 9)) == 3
