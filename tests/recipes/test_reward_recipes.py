"""The recipes that make their own labels, and those that train a reward model beside the policy."""

import json
import math

import pytest

import perstep
from perstep.core.steps import signal
from perstep.trainer.run_folder import RunFolder

import planted
from helpers import ROOT, advantages, episode
from scripted_judge import Scripted, actions

GAMES = ROOT / "tests" / "games.py"
FIRST_WORD = f"{ROOT}/tests/planted.py:FirstWord"


@pytest.fixture
def small(model_folder, tmp_path):
    return {"model": model_folder, "out": tmp_path / "run", "updates": 1, "learning_rate": 0.003}


@pytest.fixture
def solutions(small, tmp_path, monkeypatch):
    """A helper model goes wrong after a "hole", and as a judge overlooks one beside "right"."""

    def say(prompt, seed):
        if "first one that is wrong" not in prompt:
            return f"The answer is {2 if 'hole' in prompt else 1}"
        wrong = [n for n, text in actions(prompt) if "hole" in text and "right" not in text]
        return json.dumps({"step": wrong[0] if wrong else None})

    monkeypatch.setattr("perstep.api.trainer_setup.open_model", lambda *_: Scripted(say))
    episodes = planted.log(10, labelled=False)
    for solution in episodes:
        solution.reference = "1"
        for place, step in enumerate(solution.steps):
            step.observation, step.continues = None, place > 0
    perstep.write(episodes, tmp_path / "log.jsonl")
    return small | {"data": tmp_path / "log.jsonl", "value_rollouts": 1}


def test_math_shepherd_learns_from_what_the_completions_say(solutions):
    run = RunFolder(perstep.train(**solutions, method="math-shepherd").out)
    for solution in perstep.read(run.path):
        said = ["".join(step.text for step in solution.steps[: n + 1]) for n in range(3)]
        labels = [signal(step, "completions") for step in solution.steps]
        assert labels == [-1 if "hole" in text else 1 for text in said]
    assert run.rows()[0]["reward_examples"] == 8 * 4 * 3


def test_consensus_learns_only_where_both_name_the_same_first_error(solutions):
    run = RunFolder(perstep.train(**solutions, method="consensus-filtered").out)
    firsts = [
        next(((n, s.text) for n, s in enumerate(e.steps) if "hole" in s.text), (2, ""))
        for e in perstep.read(run.path)
    ]
    agreed = [place + 1 for place, text in firsts if "right" not in text]
    assert len(agreed) < len(firsts)
    assert run.rows()[0]["reward_examples"] == sum(agreed)


def test_the_pieces_of_a_split_are_what_is_labelled(solutions):
    run = perstep.train(**solutions, method="adaptive-step", split_share=0.3)
    [row] = RunFolder(run.out).rows()
    assert row["reward_examples"] > row["steps"]


@pytest.mark.parametrize("on_log", [True, False])
def test_rollouts_label_a_log_or_fresh_episodes(small, tmp_path, on_log):
    env = f"{GAMES}:ForkedCoins"
    if on_log:
        played = perstep.run(env=env, model=small["model"], tasks=5, samples=2)
        perstep.write(played, tmp_path / "log.jsonl")
        small |= {"data": tmp_path / "log.jsonl"}
    few = {"tasks": 4, "samples": 2, "eval_episodes": 2, "value_rollouts": 2}
    [row] = RunFolder(perstep.train(**small | few, env=env, method="rollout-prm").out).rows()
    assert (row["reward_examples"], row["reward_loss"]) == (4 * 2 * 3, pytest.approx(math.log(2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "source"),
    [
        ("prime", "step_score"),
        ("istar", "step_score"),
        ("spa", "progress"),
        ("redistribute", "attribution"),
    ],
)
def test_beside_a_policy_the_reward_model_learns_which_steps_were_right(small, method, source):
    frozen = {"learning_rate": 0, "reward.learning_rate": 0.005, "updates": 6, "eval_episodes": 1}
    given = small | frozen | {"tasks": 2, "samples": 8, "history": 0, "checkpoint_every": 99}
    run = RunFolder(perstep.train(**given, env=FIRST_WORD, method=method).out)
    played = perstep.read(run.episodes(6))
    steps = [episode.steps[0] for episode in played]
    right, wrong = ([signal(s, source) for s in steps if s.text == w] for w in ("left", "right"))
    assert min(right) > max(wrong)
    assert advantages(played, method) == [[step.advantage for step in e.steps] for e in played]
    assert (run.adapter.exists(), run.trained("reward").exists()) == (True, True)


def test_istar_recall_scores_after_it_has_learned_from_earlier_updates_too(small):
    given = small | {"env": FIRST_WORD, "updates": 3, "tasks": 1, "samples": 8, "eval_episodes": 1}
    given |= {"learning_rate": 0, "reward.learning_rate": 0.003, "recall": 1}
    run = RunFolder(perstep.train(**given, method="istar-recall").out)
    batches = [perstep.read(run.episodes(update)) for update in (1, 2, 3)]
    assert list(map(len, batches)) == [8, 8, 8]  # the policy learns from its own update alone
    a, b, c = (sum(x.outcome > y.outcome for x in batch for y in batch) for batch in batches)
    assert min(a, b, c) > 0
    assert [row["reward_examples"] for row in run.rows()] == [a, a + b, b + c]
    assert all(signal(step, "step_score") for e in batches[0] for step in e.steps)  # istar's are 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('stages = [{learn = "reward"}]', r"names the model 'reward', which \[models\] lacks"),
        ('stages = [{learn = "model"}]\nmodels.model.kind = "share"', "cannot be named 'model'"),
        ('stages = [{learn = "a"}]\nmodels."../a".kind = "share"', "should match pattern"),
    ],
)
def test_a_recipe_must_declare_its_models_under_usable_names(tmp_path, text, message):
    (file := tmp_path / "a.toml").write_text(text)
    with pytest.raises(perstep.InputError, match=message):
        advantages([episode(1)], str(file))


def test_a_reward_models_recipe_gives_no_credit():
    with pytest.raises(perstep.InputError, match="prm trains a reward model"):
        advantages([episode(1)], "prm")
