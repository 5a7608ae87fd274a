"""Whole runs of the recipes that learn from preferences and words: on a log, and in play."""

import json

import pytest
import torch
from safetensors.torch import load_file

import perstep
from perstep import InputError
from perstep.formats.training_data import from_log

import games
import tiny
from learning import said
from scripted_judge import Scripted, lines, sensible

SMALL = {"tasks": 8, "eval_episodes": 16, "learning_rate": 0.01, "lora_rank": 4}


def rated_log(path, tasks=20):
    """Each task is answered both ways. A person rated both, and corrected the wrong one."""
    log = []
    for n in range(tasks):
        wrong = said(f"pick {n}", "go right", score=-1, text="say left", edit="go left")
        right = said(f"pick {n}", "go left", score=1)
        log += [
            e.model_copy(update={"outcome": o, "success": bool(o)})
            for e, o in ((wrong, 0), (right, 1))
        ]
    perstep.write(log, path)
    return path


class Commented(games.Coins):
    def step(self, action):
        *result, info = super().step(action)
        said = [{"source": "critic", "score": 2 * self.right[-1] - 1, "text": "say left"}]
        return *result, info | {"feedback": said}


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "step-dpo", "kto", "step-kto", "full-step-dpo"])
def test_a_log_teaches_the_good_reply_on_held_out_tasks(model_folder, tmp_path, method):
    log = rated_log(tmp_path / "log.jsonl")
    perstep.train(
        data=log, method=method, model=model_folder, out=tmp_path / "run", updates=5, **SMALL
    )
    before, after = (
        perstep.read(tmp_path / "run" / "held-out" / f"00000{n}.jsonl") for n in (0, 5)
    )

    def lead(episodes):
        scores = [
            (e.success, f.score) for e in episodes for f in e.feedback if f.source == "mean_logprob"
        ]
        return sum(score if good else -score for good, score in scores) / len(scores)

    assert lead(after) > lead(before) + 0.05
    learned = {
        e.task for path in (tmp_path / "run" / "episodes").iterdir() for e in perstep.read(path)
    }
    assert not learned & {e.task for e in after}


def test_sft_imitates_good_steps_and_edits_and_is_measured_by_its_loss(model_folder, tmp_path):
    given = {"data": rated_log(tmp_path / "log.jsonl"), "model": model_folder, **SMALL}
    summary = perstep.train(method="sft", out=tmp_path / "run", updates=5, **given)
    assert summary.after.loss < 0.6 * summary.before.loss
    assert (summary.after.figures, summary.after.episodes) == ({}, 8)
    examples = from_log(perstep.read(tmp_path / "run" / "examples" / "000001.jsonl")).examples
    weighted = (zip(e.episode.steps, e.step_weights, strict=True) for e in examples)
    assert [step.text for own in weighted for step, weight in own if weight] == ["go left"] * 16


def test_a_resumed_distillation_equals_an_unbroken_one(model_folder, tmp_path):
    given = {
        "data": rated_log(tmp_path / "log.jsonl"),
        "method": "self-distill",
        "model": model_folder,
    }
    whole = perstep.train(out=tmp_path / "a", updates=4, teacher_rate=0.3, **given, **SMALL)
    perstep.train(out=tmp_path / "b", updates=2, teacher_rate=0.3, **given, **SMALL)
    perstep.train(out=tmp_path / "b", resume=True, updates=4)
    a, b = (load_file(tmp_path / run / "adapter" / "adapter_model.safetensors") for run in "ab")
    torch.testing.assert_close(a, b)
    assert whole.after.loss != whole.before.loss


def test_with_an_environment_the_tasks_of_the_log_are_not_played(model_folder, tmp_path):
    log = perstep.run(env=Commented, model=model_folder, tasks=6, out=tmp_path / "log.jsonl")
    given = {"env": Commented, "method": "step-kto", "labels": "critic", "model": model_folder}
    summary = perstep.train(
        data=tmp_path / "log.jsonl", out=tmp_path / "run", updates=1, **given, **SMALL
    )
    played = perstep.read(tmp_path / "run" / "held-out" / "000001.jsonl")
    assert summary.after.episodes == len({e.task for e in played} - {e.task for e in log}) == 16
    assert rows(tmp_path / "run")[0]["episodes"] == 6


@pytest.mark.parametrize(
    ("method", "settings", "measured"),
    [
        ("self-distill", {}, "teacher_gap"),
        ("self-distill-solved", {}, "teacher_gap"),
        ("rl-self-distill", {"amplify": 2}, "teacher_gap"),
        ("serl", {}, "clip_fraction"),
        ("turnsight", {}, "clip_fraction"),
        ("step-dpo", {"labels": "critic"}, "pair_accuracy"),
    ],
)
def test_a_recipe_learns_in_play_and_the_policy_sees_no_comment(
    model_folder, tmp_path, method, settings, measured
):
    perstep.train(
        env=Commented,
        method=method,
        model=model_folder,
        out=tmp_path,
        updates=1,
        **SMALL,
        **settings,
    )
    [row] = rows(tmp_path)
    assert measured in row
    assert row["grad_norm"] > 0
    steps = [s for e in perstep.read(tmp_path / "episodes" / "000001.jsonl") for s in e.steps]
    assert steps
    assert not any("say left" in tiny.tokenizer().decode(s.tokens.context) for s in steps)


@pytest.mark.parametrize("method", ["hint-sd", "computersd"])
def test_a_judges_words_reach_the_teacher_alone(model_folder, tmp_path, monkeypatch, method):
    def answering(prompt, _):
        if "<rewrite>" in prompt:
            return "<rewrite>right</rewrite>"
        verdicts = map(json.loads, sensible(prompt, ["left"]).splitlines())
        return lines(*(verdict | {"reason": "pick the other"} for verdict in verdicts))

    monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: Scripted(answering))
    given = {"env": games.Coins, "model": model_folder, "out": tmp_path, "updates": 1}
    perstep.train(method=method, **given, **SMALL)
    batch = perstep.read(tmp_path / "episodes" / "000001.jsonl")
    steps = [step for episode in batch for step in episode.steps if step.train]
    assert {step.text for step in steps} == {"left"} | ({"right"} if method != "hint-sd" else set())
    assert any(episode.success for episode in batch) == (method != "hint-sd")
    assert rows(tmp_path)[0]["examples"] == len(steps)
    assert not any("the other" in tiny.tokenizer().decode(s.tokens.context) for s in steps)


def test_a_log_with_nothing_to_learn_names_the_methods_that_might_suit(tmp_path):
    perstep.write([said(str(n), "a") for n in range(9)], log := tmp_path / "log.jsonl")
    for method in ("self-distill", "step-dpo", "step-kto"):
        with pytest.raises(InputError, match=r"On a log, comments suit|perstep methods --data"):
            perstep.train(data=log, method=method, model="/no/model", out=tmp_path / "run")
