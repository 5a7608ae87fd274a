"""Each self-training recipe, end to end on a tiny model."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from shop import SPECS, clerk, simulator, writer

import perstep
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT
from scripted_judge import Scripted, sensible, trusting
from training import imitations, recorded, sides_of, texts_of

GUESS, CORRIDOR = (f"{ROOT}/tests/retried.py:{name}" for name in ("Guess", "Corridor"))
SHOP = {"name": "apis", "specs": SPECS, "simulator": "simulator"}
SMALL = {"updates": 1, "tasks": 2, "samples": 4, "minibatches": 2, "eval_episodes": 1}


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    """Return the last update's metrics and data. Helper models are scripted, by name."""

    def run(method, out="run", chats=None, **settings):
        monkeypatch.setattr(
            "perstep.models.loading._open_local", lambda name, _: (chats or {}).get(name)
        )
        teacher = {"judge_model": "teacher"} if chats else {}
        given = SMALL | teacher | {"dtype": "float32"} | settings
        perstep.train(model=model_folder, method=method, out=tmp_path / out, **given)
        folder = RunFolder(tmp_path / out)
        assert folder.rows()[-1].get("grad_norm", 0) + folder.rows()[-1].get("reward_grad_norm", 0)
        return folder.rows()[-1], recorded(folder, given["updates"])

    return run


def first_imitated(example):
    return next(place for place, weight in enumerate(example.step_weights) if weight)


def test_rest_em_starts_each_round_afresh_from_capped_successes(train, tmp_path):
    """Adam's first step moves a weight by the rate at most, so three in a row would go further."""
    settings = {"updates": 3, "minibatches": 1, "learning_rate": 0.01, "keep_per_task": 1}
    row, data = train("rest-em", env=CORRIDOR, samples=8, **settings)
    by_id = {episode.id: episode for episode in data.episodes}
    assert [by_id[e.episode.meta["origin"]].success for e in data.examples] == [True, True]
    assert row["examples"] == len(imitations(data.examples))
    weights = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    moved = torch.cat([w.flatten() for name, w in weights.items() if "lora_B" in name])
    assert moved.abs().max().item() == pytest.approx(0.01, rel=1e-3)


def test_rise_learns_from_first_attempts_and_from_best_retries(train):
    row, data = train("rise", env=GUESS)
    assert row["examples"] == len(data.episodes) + row["best_retries_passed"] > len(data.episodes)
    assert {round(w, 1) for e in data.examples for w in e.step_weights if w} == {1, 12.2}


def test_mucode_trains_its_verifier_and_relabels_with_a_passing_answer(train):
    row, data = train("mucode", env=GUESS)
    assert row["reward_examples"] == len(data.pairs) > 0
    assert row["grad_norm"] > 0 < row["reward_grad_norm"]
    made = [example.episode for example in data.examples]
    assert all(e.steps[-1].text == e.messages[0]["content"] for e in made)
    assert max(len(episode.steps) for episode in made) > 1


def test_mutual_taught_gives_the_reward_model_pairs_of_its_own_too(train, tmp_path):
    with pytest.raises(perstep.InputError, match="needs a trained reward model"):
        train("mutual-taught", out="untrained", env=CORRIDOR)
    train("mucode", out="first", env=GUESS)
    row, data = train("mutual-taught", env=CORRIDOR, **{"reward.model": tmp_path / "first"})
    by_id, pairs = {e.id: e for e in data.episodes}, {None: [], "reward": []}
    for pair in data.pairs:
        pairs[pair.model].append([by_id[s.meta["origin"]] for s in sides_of([pair])])
    assert (row["examples"], row["reward_examples"]) == (2, 2 + len(pairs["reward"]))
    for best, worst in pairs[None]:
        assert best.feedback[0].score > worst.feedback[0].score
    versions = {tuple(side.steps[0].tokens.version for side in pair) for pair in pairs["reward"]}
    assert versions == {(1, 0)}


def test_agent_r_splices_where_the_actor_finds_fault(train):
    _, data = train("agent-r", env=CORRIDOR, samples=1, rounds=2)
    recoveries = [example for example in data.examples if example.made_by == "spliced"]
    assert recoveries
    searched = [
        e.steps[-1] for e in data.episodes if "visits" in e.steps[-1].meta and not e.success
    ]
    assert {feedback.source for step in searched for feedback in step.feedback} == {"actor"}
    for example in recoveries:
        first = first_imitated(example)
        assert first > 0
        assert re.fullmatch(r"<think>.+</think>\n(left|right)", example.episode.steps[first].text)


def test_self_reflected_never_imitates_the_step_that_the_teacher_faults(train):
    def say(prompt, _):
        return sensible(prompt, wrong=["left"]) if '"kind"' in prompt else "right"

    _, data = train("self-reflected", chats={"teacher": Scripted(say)}, env=CORRIDOR, samples=8)
    recoveries = [example for example in data.examples if example.made_by == "taken_over"]
    assert recoveries
    for example in recoveries:
        first = first_imitated(example)
        said = [step.text for step in example.episode.steps[first - 1 : first + 1]]
        assert said == ["left", "<think>It slipped.</think>\nright"]
    assert set(imitations(e for e in data.examples if e not in recoveries)) == {"right"}


def test_turnstile_imitates_calls_that_were_written_again(train):
    chats = {"teacher": Scripted(clerk), "simulator": Scripted(simulator)}
    row, data = train("turnstile", chats=chats, env=SHOP, samples=1, max_tokens=4)
    assert (row["success"], row["rewritten"] > 0) == (1, True)
    assert row["examples"] == sum(len(episode.steps) for episode in data.episodes)
    assert not any("sloppy" in episode.model_dump_json() for episode in texts_of(data))


def test_toolmind_masks_what_the_judge_faults_and_keeps_self_corrections(train):
    teacher = Scripted(clerk, lambda prompt: trusting(prompt, wrong="Done"))
    chats = {"teacher": teacher, "simulator": Scripted(simulator)}
    row, data = train("toolmind", chats=chats, env=SHOP, samples=1, max_tokens=4)
    assert len(data.examples) == len(data.episodes)
    for weights in (example.step_weights for example in data.examples):
        assert weights == [0, 1] * (len(weights) // 2) + [0]
    assert row["examples"] == row["refused"] > 0


def test_refed_learns_from_a_log_of_seeds(train, tmp_path):
    talks = [[("user", f"Why {n}?"), ("assistant", "Because.")] for n in range(5)]
    rows = ({"messages": [{"role": r, "content": c} for r, c in talk]} for talk in talks)
    (seeds := tmp_path / "seeds.jsonl").write_text("\n".join(map(json.dumps, rows)))
    row, data = train("refed", chats={"teacher": Scripted(writer)}, data=seeds, variants=2)
    texts = sorted(imitations(data.examples))
    assert texts == sorted(["Because.", "Polished answer 0.", "Polished answer 1."] * 2)
    assert row["examples"] == 6
