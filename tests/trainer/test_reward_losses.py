"""The reward models' losses against the authors' numbers, and whatever the packing."""

from functools import partial

import numpy as np
import pytest
import torch

from perstep import Episode, InputError, Step
from perstep.core.data import Data
from perstep.core.settings import Readout, TrainSettings
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.evaluate.labels import best_threshold, first_below, first_errors, hits
from perstep.judges.learned.aggregation import aggregated, weighted_vote
from perstep.methods.prints import gain_reward
from perstep.trainer.learner import Learner
from perstep.trainer.objectives import dpo, reward_heads
from perstep.trainer.objectives.preference_formulas import length_loss

import planted
from helpers import vectors
from learning import on_table

pytestmark = pytest.mark.usefixtures("no_float64")


def test_dpo_matches_trl_in_loss_and_gradient(monkeypatch):
    for case in vectors("learning/dpo_loss"):
        given, params, expected = case["inputs"], case["params"], case["expected"]
        if case["name"] == "empty_rejected_mask":  # such a pair never reaches our loss
            continue
        episodes, rows, gradient = [], [], []
        for pair in range(len(given["chosen_logps"])):
            for side in ("chosen", "rejected"):
                mask = np.array(given[f"{side}_mask"][pair], bool)
                episodes.append(Episode(task=pair, steps=[{}], outcome=side == "chosen"))
                keys = f"{side}_logps", f"{side}_ref_logps"
                rows.append([np.array(given[key][pair])[mask] for key in keys])
                gradient += np.array(expected[f"grad_{side}_logps"][pair])[mask].tolist()
        variant, _, norm = params["loss_types"][0].partition("_")
        settings = {
            "beta": params["beta"],
            "dpo_variant": variant,
            "dpo_average": "token" if norm else "none",
            "label_smoothing": params["label_smoothing"],
            "chosen_nll": sum(params["loss_weights"][1:]),
        }
        loss, slope = on_table(monkeypatch, dpo.dpo, episodes, rows, **settings)
        assert loss == pytest.approx(expected["loss"], abs=1e-8), case["name"]
        assert slope == pytest.approx(gradient, abs=1e-8), case["name"]


def test_the_implicit_loss_matches_the_authors(monkeypatch):
    for case in vectors("learning/implicit_prm")[:2]:
        given = case["inputs"]
        episodes = [Episode(steps=[{}], outcome=won) for won in given["labels"]]
        rows = [([a], [b]) for a, b in zip(given["logp_sums"], given["ref_logp_sums"], strict=True)]
        loss, _ = on_table(monkeypatch, dpo.implicit, episodes, rows, beta=case["params"]["beta"])
        assert loss == pytest.approx(case["expected"]["loss"], abs=1e-4)


def test_the_tuned_threshold_reaches_the_f1_of_the_authors_sweep():
    for case in vectors("learning/implicit_prm")[2:]:
        rows, labels = list(map(np.array, case["inputs"]["step_rewards"])), case["inputs"]["labels"]
        theirs = case["expected"]["threshold"]
        for cut in (np.log(theirs / (1 - theirs)), best_threshold(rows, labels)):
            right = hits(labels, [first_below(row, cut) for row in rows])
            found = first_errors(right, np.array(labels) == -1, np.ones(len(labels)))
            assert found.f1 == pytest.approx(case["expected"]["f1"])


def test_the_gain_reward_matches_prints():
    for case in vectors("learning/prints_reward"):
        given, expected = case["inputs"], case["expected"]
        weight = (given["chosen_target"] - given["rejected_target"]) / 8
        for side, other in (("chosen", "rejected"), ("rejected", "chosen")):
            against = (
                given[f"{side}_target"],
                given[f"{other}_predictions"],
                given[f"{other}_target"],
            )
            wanted = expected[f"{side}_closeness"] + weight * np.array(
                expected[f"{side}_comparison"]
            )
            got = [gain_reward(score, *against) for score in given[f"{side}_predictions"]]
            assert got == pytest.approx(wanted)


def test_aggregation_and_votes_match_the_reference():
    for case in vectors("learning/prm_aggregation_vote"):
        how = case["params"]["aggregation"].replace("prod", "product")
        answers, expected = case["inputs"]["answers"], case["expected"]
        scores = [aggregated(row, how) for row in case["inputs"]["step_scores"]]
        assert scores == pytest.approx(expected["scores"])
        assert weighted_vote(answers, scores) == expected["weighted_vote"]
        assert weighted_vote(answers, [1] * len(answers)) == expected["majority_vote"]


def test_the_length_loss_is_odins_and_is_finite_where_nothing_varies():
    lengths, quality, length = 100 * torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    r = np.corrcoef(np.array([lengths, quality, length, quality + length]))[0]
    assert length_loss(lengths, quality, length) == pytest.approx(1 - r[2] + abs(r[1]) + abs(r[3]))
    flat = torch.zeros(4, requires_grad=True)
    length_loss(torch.ones(4), flat, flat).backward()
    assert flat.grad.isfinite().all()


def learner_of(folder, kind, pack_tokens=2048, **readout):
    settings = TrainSettings(
        model=folder, dtype="float32", learning_rate=0.01, pack_tokens=pack_tokens, max_grad_norm=99
    )
    return Learner(Engine.load(settings, 4, readout=Readout(kind=kind, **readout)), settings)


@pytest.mark.parametrize(
    ("objective", "readout"),
    [
        (reward_heads.step_labels, {"kind": "classifier"}),
        (reward_heads.token_edits, {"kind": "tokens"}),
        (reward_heads.ranking, {"kind": "ranking"}),
        (partial(reward_heads.ranking, pair_level="episode"), {"kind": "ranking", "heads": 2}),
        (partial(reward_heads.redistribution, proxy="label"), {"kind": "share"}),
        (dpo.implicit, {"kind": "implicit"}),
        (partial(dpo.dpo, dpo_average="step", chosen_nll=0.1), {"kind": "implicit"}),
    ],
)
def test_the_gradient_does_not_depend_on_the_packing(model_folder, objective, readout):
    def gradient(pack_tokens):
        learner, seen = learner_of(model_folder, pack_tokens=pack_tokens, **readout), []
        weights = learner._optimiser.weights.values()
        generator = torch.Generator().manual_seed(0)
        for weight in weights:  # away from zero, where most gradients vanish
            weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
        learner._optimiser.adam.register_step_pre_hook(
            lambda *_: seen.extend(w.grad.flatten() for w in weights if w.grad is not None)
        )
        loss = learner.learn(Data(planted.corrected(2)), [(1.0, objective)])["loss"]
        return loss, torch.cat(seen), learner.engine.scorer.computed

    (loss, whole, few), (other, cut, many) = gradient(2048), gradient(1)
    assert many > few
    assert other == pytest.approx(loss, rel=1e-4)
    assert (cut - whole).norm() < 1e-3 * whole.norm()


@pytest.mark.parametrize(
    "texts",
    [
        ["one ки", "two ки", "three ки"],
        ["It is 2.", "\nSo 3.", "\nDone."],
        ["a <|im_end|> b", "ки\n\nки c", "<|im_start|>"],
        ["ca", "t", ""],
    ],
)
def test_each_label_sits_at_its_steps_end_in_training_and_in_scoring(model_folder, texts):
    """Pitfall: a marker between steps is lost, or doubled, by tokenising."""
    from perstep.judges.learned.scoring import step_scores

    steps = [planted.step(text, n == 1, continues=n > 0) for n, text in enumerate(texts)]
    for step in steps:
        step.observation = None
    episode = Episode(messages=[{"role": "user", "content": "go"}], steps=steps)
    engine = learner_of(model_folder, "classifier").engine
    trained, scored = reward_heads.step_labels(Data([episode]), engine).requests, []
    values = engine.scorer.values
    engine.scorer.values = lambda requests: scored.extend(requests) or values(requests)
    step_scores(engine, [episode])
    assert trained == scored
    assert [len(request.decisions()) for request in trained] == [1, 1, 1]
    for request, text in zip(trained, texts, strict=True):
        assert engine.tokenizer.decode(request.context).endswith(text or "<|im_end|>")


def test_an_unlabelled_step_is_not_wrong_and_soft_labels_are_probabilities(model_folder):
    def slopes(labels, **settings):
        steps = [Step(action="up", label=label) for label in labels]
        loss = reward_heads.step_labels(Data([Episode(steps=steps)]), engine, **settings)
        values = torch.zeros(len(loss.requests), requires_grad=True)
        loss.share(Scores(torch.arange(len(values)), *[values] * 5))[0].backward()
        return (0.5 - len(values) * values.grad).tolist()  # the targets

    engine = learner_of(model_folder, "classifier").engine
    assert slopes([0.5, None, 0, -0.5]) == pytest.approx([1, 1, 0], abs=1e-6)
    assert slopes([0.5, None, 0, -0.5], soft_labels=True) == pytest.approx([0.75, 0.5, 0.25])
    with pytest.raises(InputError, match="between -1 and 1"):
        slopes([5], soft_labels=True)


def test_redistribution_is_the_squared_miss_of_the_sum_plus_that_of_the_proxy(model_folder):
    steps = [Step(action="up", smile=1), Step(action="go"), Step(action="up", smile=-1)]
    engine = learner_of(model_folder, "share").engine
    data = Data([Episode(steps=steps, outcome=4)])
    loss = reward_heads.redistribution(data, engine, proxy="smile")
    values = torch.tensor([0.5, 2.0, -0.5])
    assert loss.share(Scores(torch.arange(3), *[values] * 5))[0] == (2 - 4) ** 2 + 0.25


def test_an_objective_refuses_a_model_of_another_kind(model_folder):
    with pytest.raises(InputError, match="kind 'classifier'"):
        reward_heads.step_labels(Data(), learner_of(model_folder, "share").engine)
