"""Methods that make their own data from prompts: C3PO and CDF."""

import re
from statistics import fmean

import pytest
import torch

import perstep
from perstep.core.episode import text_of
from perstep.core.settings import TrainSettings
from perstep.engine.core import Engine
from perstep.methods.c3po import scoped
from perstep.methods.cdf import by_difficulty
from perstep.models.drafting import drafts, openings
from perstep.rollout.branch_points import uncertainty
from perstep.trainer.objectives.sft import likelihood
from perstep.trainer.run_folder import RunFolder
from perstep.transforms.labels import step_pairs

import tiny
from helpers import vectors
from scripted_judge import Scripted
from training import recorded, settings_for, texts_of

RULE = "No emoji in mail to my boss."


def asking(*requests):
    return [
        perstep.Episode(task=text, messages=[{"role": "user", "content": text}], steps=[])
        for text in requests
    ]


def request_in(prompt):
    return re.search(r"<request>\n(.*)\n</request>", prompt)[1]


def write(prompt, _):
    if "<rewrite>" in prompt:
        return "<rewrite>Better.</rewrite>"
    if "<request>" not in prompt:
        return "It is gibberish."
    return f"Mail {'mum' if 'does not apply' in prompt else 'the boss'}: {request_in(prompt)[-4:]}"


def believe(prompt):
    """The rule applies to mail to the boss, and the attempt that sorts first is the better."""
    if "<request>" in prompt:
        return 0.9 if "boss" in request_in(prompt) else 0.1
    first, second = prompt.split("<attempt_A>")[1].split("<attempt_B>")
    return 0.9 if first < second else 0.1


@pytest.fixture
def engine(model_folder):
    return Engine.load(TrainSettings(model=model_folder, max_tokens=5, dtype="float32"), 4)


def test_drafts_come_from_the_starting_weights_whatever_has_been_learned(engine):
    prompts = openings(asking("one", "two", "one"))
    before = [draft.steps[0].tokens.action for draft in drafts(engine, prompts)]
    with torch.no_grad():
        for weight in engine.weights.values():
            weight.add_(0.5)
    assert [draft.steps[0].tokens.action for draft in drafts(engine, prompts)] == before
    assert len(before) == 2


def test_a_prompt_with_no_room_for_an_answer_is_counted(engine, caplog):
    assert drafts(engine, asking("? " * 3000)) == [None]
    assert "1 prompts were left out" in caplog.text


@pytest.mark.parametrize("case", vectors("authors/c3po"))
def test_what_c3po_adds_to_dpo_is_what_its_authors_add(engine, case):
    prompts, settings = asking("Sing", "Add up", "Rest"), settings_for("c3po", scoped)
    batch, _ = scoped(prompts, engine, Scripted(write, believe), rule=RULE, **settings)
    loss = likelihood(batch, engine, **settings_for("c3po", likelihood))
    [scores] = engine.scorer.packs(loss.requests)
    given = zip(loss.requests, case["near_nll"] + case["outside_nll"], strict=True)
    logprobs = torch.tensor([-nll for request, nll in given for _ in request.action])
    anchors = loss.share(scores._replace(logprobs=logprobs[scores.places]))[0].item()
    assert fmean(case["dpo"]) + anchors == pytest.approx(case["loss"])


def test_the_rule_is_a_comment_in_scope_and_anchors_weigh_a_tenth_and_a_fifth(engine):
    prompts = asking("Tell my boss", "Sing", "Add up")
    batch, counts = scoped(prompts, engine, Scripted(write, believe), rule=RULE)
    assert counts == {"inside": 4, "near": 3, "outside": 2, "unsorted": 0}
    commented = [text_of(e.messages) for e in texts_of(batch) if e.steps[0].feedback]
    assert commented == [
        *(f"Mail the boss: {end}" for end in ("boss", "Sing", "d up")),
        "Tell my boss",
    ]

    loss = likelihood(batch, engine, likelihood_mean="example")
    [scores] = engine.scorer.packs(loss.requests)
    stock = tiny.model()
    nll = [-tiny.stock_logprobs(stock, r.context, r.action).mean().item() for r in loss.requests]
    assert ["mum" in text_of(e.episode.messages) for e in batch.examples] == [True] * 3 + [
        False
    ] * 2
    assert loss.share(scores)[0].item() == pytest.approx(
        0.1 * fmean(nll[:3]) + 0.2 * fmean(nll[3:]), rel=1e-4
    )


def test_a_writer_that_says_nothing_is_an_error(engine):
    with pytest.raises(perstep.InputError, match="judge_model"):
        scoped(asking("Sing"), engine, Scripted(lambda *_: "", believe), rule=RULE)


def test_the_kind_of_feedback_goes_by_the_perplexity_of_the_answer(engine):
    prompts = asking(*(f"Pick {n}" for n in range(6)))
    ranked = sorted(drafts(engine, prompts), key=lambda draft: uncertainty(draft.steps[0]))
    own = {draft.task: draft.steps[0].text for draft in ranked}
    tasks, judge = list(own), Scripted(write, believe)
    batch, _ = by_difficulty(prompts, engine, judge)
    pairs = batch.pairs
    assert [e.task for e in batch.episodes] == tasks[2:4]
    assert [pair.chosen.task for pair in pairs] == tasks[:2] + tasks[4:]
    assert all(pair.rejected.steps[0].text == own[pair.chosen.task] for pair in pairs[:2])
    assert all(pair.chosen.messages == pair.rejected.messages for pair in pairs)
    assert "gibberish" not in "".join(e.model_dump_json() for e in texts_of(batch))
    for chosen, rejected in ((pair.chosen, pair.rejected) for pair in pairs[2:]):
        assert own[chosen.task] in (chosen.steps[0].text, rejected.steps[0].text)
        assert chosen.steps[0].text < rejected.steps[0].text


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("perstep.pipeline.slots.open_model", lambda _: Scripted(write, believe))
    perstep.write(asking(*(f"Pick {n}" for n in range(8))), log := tmp_path / "log.jsonl")
    small = {"updates": 1, "tasks": 3, "max_tokens": 4, "model": model_folder, "data": log}

    def train(method, **settings):
        perstep.train(**small | settings, method=method, judge_model="writer", out=tmp_path / "run")
        [row] = RunFolder(tmp_path / "run").rows()
        assert row["grad_norm"] > 0
        return recorded(RunFolder(tmp_path / "run")), row

    return train


def test_c3po_prefers_rewrites_in_scope_alone_and_never_shows_the_policy_the_rule(train):
    batch, row = train("c3po", rule=RULE)
    pairs = step_pairs(batch.episodes, "rewrite")
    assert [(text_of(p.decision.prompt)[:13], text_of(p.chosen)) for p in pairs] == [
        ("Mail the boss", "Better.")
    ] * 3
    anchored = [text_of(e.episode.messages)[:8] for e in batch.examples if e.step_weights[0]]
    assert sorted(text.strip(" 01234567") for text in anchored) == ["Mail mum"] * 3 + ["Pick"] * 3
    assert not any(RULE in text_of(e.messages) for e in texts_of(batch))
    assert {"nll", "pair_accuracy"} <= row.keys()


def test_c3po_needs_a_rule(train):
    with pytest.raises(perstep.InputError, match="rule"):
        train("c3po")


def test_cdf_trains_on_one_pair_of_each_kind(train):
    batch, row = train("cdf")
    assert [text_of(pair.chosen) for pair in step_pairs(batch.episodes, "rewrite")] == ["Better."]
    assert row["examples"] == 3
