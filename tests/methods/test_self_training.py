"""Each self-training recipe, end to end on a tiny model."""

import json
import re

import pytest
import torch
from perstep.transforms.lessons import is_lesson, preferences, weight_of
from safetensors.torch import load_file
from shop import SPECS, clerk, simulator, writer

import perstep
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT
from scripted_judge import Scripted, sensible, trusting

GUESS, CORRIDOR = (f"{ROOT}/tests/retried.py:{name}" for name in ("Guess", "Corridor"))
SHOP = {"name": "apis", "specs": SPECS, "simulator": "simulator"}
SMALL = {"updates": 1, "tasks": 2, "samples": 4, "minibatches": 2, "eval_episodes": 1}


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    """Return the last update's metrics and episodes. Helper models are scripted, by name."""
    monkeypatch.setattr("perstep.trainer.report.plot", lambda *_: None)

    def run(method, out="run", chats=None, **settings):
        monkeypatch.setattr(
            "perstep.models.loading._open_local", lambda name, _: (chats or {}).get(name)
        )
        teacher = {"judge_model": "teacher"} if chats else {}
        given = SMALL | teacher | {"dtype": "float32"} | settings
        perstep.train(model=model_folder, method=method, out=tmp_path / out, **given)
        folder = RunFolder(tmp_path / out)
        assert folder.rows()[-1].get("grad_norm", 0) + folder.rows()[-1].get("reward_grad_norm", 0)
        return folder.rows()[-1], perstep.read(folder.episodes(given["updates"]))

    return run


def taught(log):
    return [step for episode in log for step in episode.own_steps if weight_of(step)]


def test_rest_em_starts_each_round_afresh_from_capped_successes(train, tmp_path):
    """Adam's first step moves a weight by the rate at most, so three in a row would go further."""
    settings = {"updates": 3, "minibatches": 1, "learning_rate": 0.01, "keep_per_task": 1}
    row, log = train("rest-em", env=CORRIDOR, samples=8, **settings)
    chosen = [episode for episode in log if taught([episode])]
    assert [episode.success for episode in chosen] == [True, True]
    assert row["examples"] == len(taught(log))
    weights = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    moved = torch.cat([w.flatten() for name, w in weights.items() if "lora_B" in name])
    assert moved.abs().max().item() == pytest.approx(0.01, rel=1e-3)


def test_rise_learns_from_every_turn_and_from_a_best_retry(train):
    row, log = train("rise", env=GUESS)
    turns = sum(len(episode.steps) for episode in log if not is_lesson(episode))
    assert row["examples"] == turns + row["best_retries_retries"] > turns
    assert {round(weight_of(step), 1) for step in taught(log)} == {1, 12.2}


def test_mucode_trains_its_verifier_and_relabels_with_a_passing_answer(train):
    row, log = train("mucode", env=GUESS)
    assert row["reward_examples"] == len(list(preferences(log))) > 0
    assert row["grad_norm"] > 0 < row["reward_grad_norm"]
    lessons = [episode for episode in log if taught([episode])]
    assert all(e.steps[-1].text == e.messages[0]["content"] for e in lessons)
    assert max(len(lesson.steps) for lesson in lessons) > 1


def test_mutual_taught_gives_each_model_its_own_pairs(train, tmp_path):
    with pytest.raises(perstep.InputError, match=r"reward\.model=RUN"):
        train("mutual-taught", out="untrained", env=CORRIDOR)
    train("mucode", out="first", env=GUESS)
    row, log = train("mutual-taught", env=CORRIDOR, **{"reward.model": tmp_path / "first"})
    by_id, pairs = {episode.id: episode for episode in log}, {"policy": [], "reward": []}
    for pair in preferences(log):
        pairs[pair.chosen.meta["learner"]].append([by_id[s.meta["origin"]] for s in pair[:2]])
    assert (row["examples"], row["reward_examples"]) == (2, len(pairs["reward"]))
    for best, worst in pairs["policy"]:
        assert best.feedback[0].score > worst.feedback[0].score
    versions = {tuple(side.steps[0].tokens.version for side in pair) for pair in pairs["reward"]}
    assert versions == {(1, 0)}


def test_agent_r_splices_where_the_actor_finds_fault(train):
    _, log = train("agent-r", env=CORRIDOR, samples=1, rounds=2)
    lessons = [episode for episode in log if episode.meta.get("lesson") == "recovery"]
    assert lessons
    searched = [e.steps[-1] for e in log if "visits" in e.steps[-1].meta and not e.success]
    assert {feedback.source for step in searched for feedback in step.feedback} == {"actor"}
    for lesson in lessons:
        first = next(place for place, step in enumerate(lesson.steps) if weight_of(step))
        assert first > 0
        assert re.fullmatch(r"<think>.+</think>\n(left|right)", lesson.steps[first].text)


def test_self_reflected_never_imitates_the_step_that_the_teacher_faults(train):
    def say(prompt, _):
        return sensible(prompt, wrong=["left"]) if '"kind"' in prompt else "right"

    _, log = train("self-reflected", chats={"teacher": Scripted(say)}, env=CORRIDOR, samples=8)
    lessons = list(filter(is_lesson, log))
    assert lessons
    for lesson in lessons:
        first = next(place for place, step in enumerate(lesson.steps) if weight_of(step))
        said = [step.text for step in lesson.steps[first - 1 : first + 1]]
        assert said == ["left", "<think>It slipped.</think>\nright"]
    assert {step.text for step in taught(e for e in log if not is_lesson(e))} == {"right"}


def test_turnstile_imitates_calls_that_were_written_again(train):
    chats = {"teacher": Scripted(clerk), "simulator": Scripted(simulator)}
    row, log = train("turnstile", chats=chats, env=SHOP, samples=1, max_tokens=4)
    assert (row["success"], row["rewritten"] > 0) == (1, True)
    assert row["examples"] == sum(len(episode.steps) for episode in log)
    assert not any("sloppy" in episode.model_dump_json() for episode in log)


def test_toolmind_masks_what_the_judge_faults_and_keeps_self_corrections(train):
    teacher = Scripted(clerk, lambda prompt: trusting(prompt, wrong="Done"))
    chats = {"teacher": teacher, "simulator": Scripted(simulator)}
    row, log = train("toolmind", chats=chats, env=SHOP, samples=1, max_tokens=4)
    for episode in log:
        weights = [weight_of(step) for step in episode.steps]
        assert weights == [0, 1] * (len(weights) // 2) + [0]
    assert row["examples"] == row["refused"] > 0


def test_refed_learns_from_a_log_of_seeds(train, tmp_path):
    talks = [[("user", f"Why {n}?"), ("assistant", "Because.")] for n in range(5)]
    rows = ({"messages": [{"role": r, "content": c} for r, c in talk]} for talk in talks)
    (seeds := tmp_path / "seeds.jsonl").write_text("\n".join(map(json.dumps, rows)))
    row, log = train("refed", chats={"teacher": Scripted(writer)}, data=seeds, variants=2)
    texts = sorted(step.text for step in taught(log))
    assert texts == sorted(["Because.", "Polished answer 0.", "Polished answer 1."] * 2)
    assert row["examples"] == 6
