"""Training with `--judge`: a judge's scores as step rewards."""

from functools import partial

import pytest

import perstep
from perstep import Feedback
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.settings import TrainSettings
from perstep.credit.assign import assign
from perstep.credit.shaped import apply_judge_rewards
from perstep.pipeline.recipe import CreditStage, JudgeStage
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT, episode, near

COINS = f"{ROOT}/tests/games.py:Coins"


def judged(*said, overall=None, source="j", **keys):
    """An episode of outcome 1, whose steps each have a reward of 0.5 and this feedback."""
    made = episode(1, "s" * len(said), [0.5] * len(said), **keys)
    for subject, fields in zip([made, *made.steps], [overall, *said], strict=True):
        subject.feedback = [Feedback(source=source, **fields)] if fields else []
    return made


def paid(*episodes, source="j", read=lambda batch: batch.reward):
    credited, _ = apply_judge_rewards(partial(assign, estimator=read), {source: 2}, list(episodes))
    kept = {"steps": {"__all__": {"advantage"}}}
    assert [e.model_dump(exclude=kept) for e in credited] == [
        e.model_dump(exclude=kept) for e in episodes
    ]
    return [[step.advantage for step in e.steps] for e in credited]


@pytest.mark.parametrize("source", ["j", "reward"])
def test_a_score_is_added_to_the_reward_and_silence_adds_nothing(source):
    users_fault = {"score": -1, "target": "observation"}
    made = judged({"score": -1}, None, users_fault, {"score": 0.25}, source=source)
    assert paid(made, source=source) == [[-1.5, 0.5, 0.5, 2]]


def test_a_long_failure_with_well_liked_steps_stays_below_a_short_success():
    config = resolve(TrainSettings, {"env": COINS, "judge": f"{ROOT}/tests/games.py:lefts"})
    [credit] = [s for s in config.method.recipe.stages if isinstance(s, CreditStage)]

    def returns(averaged):
        score = partial(assign, estimator=lambda batch: batch.score)
        scales = dict.fromkeys(credit.rewards, config.method_settings["judge_scale"])
        credited, _ = apply_judge_rewards(score, scales, log, averaged)
        return [episode.steps[0].advantage for episode in credited]

    log = [episode(0, "s" * 30), episode(1, "s")]
    for step in (step for made in log for step in made.steps):
        step.feedback = [Feedback(source="lefts", score=1)]
    assert returns(credit.averaged) == pytest.approx([0.1, 1.1])
    assert returns(averaged=()) == pytest.approx([3, 1.1])


@pytest.mark.parametrize(
    ("given", "summed"),
    [
        ({"method": "stepgrpo"}, {"key_steps", "validity"}),
        ({"method": "fine-grained-rlhf", "reward_model": "a-run"}, {"loops"}),
    ],
)
def test_a_papers_recipe_keeps_its_sum(given, summed):
    config = resolve(TrainSettings, {"env": COINS, "judge": "loops"} | given)
    [credit] = [s for s in config.method.recipe.stages if isinstance(s, CreditStage)]
    assert set(credit.rewards) - set(credit.averaged) == summed


def test_a_value_pays_its_rise():
    start, *later = ({"score": level, "kind": "value"} for level in (-3, -2, -2.5))
    assert paid(judged(*later, overall=start)) == [[2.5, 0.5]]


def test_an_episodes_score_goes_to_its_last_step_unless_it_sums_up_the_steps():
    assert paid(judged(None, None, overall={"score": 1})) == [[0.5, 3.5]]
    assert paid(judged({"score": 1}, overall={"score": 1, "aggregate": "min"})) == [[3.5]]


def test_a_branch_earns_what_the_originals_of_its_copies_did():
    root = judged({"score": 1}, {"score": -1}, id="a")
    branch = judged(None, {"score": 0}, parent={"episode": "a", "shared": 1})
    assert paid(root, branch, read=lambda batch: batch.score) == [[2, 2], [None, 4]]


def test_an_episode_that_lost_a_verdict_enters_no_baseline(caplog):
    log = [judged({"score": 1}), judged({"score": -1}), judged({"score": 9}, {"missing": True})]
    assert paid(*log, read=lambda b: b.score - b.score.mean()) == [[2], [-2], [None, None]]
    assert "1 episodes lack a judge's verdict" in caplog.text


def test_a_preference_between_two_is_no_reward():
    with pytest.raises(perstep.InputError, match="use --method mosaic"):
        paid(judged(None, overall={"score": 1, "against": "b"}))


def test_a_recipe_lends_its_judges_and_their_settings_and_none_runs_twice():
    config = resolve(TrainSettings, {"env": COINS, "method": "capo", "judge": "confidence-critic"})
    stages = config.method.recipe.stages
    assert [s.name for s in stages if isinstance(s, JudgeStage)] == ["hindsight", "stepwise"]
    assert stages[2].rewards == ("stepwise",)
    assert [config.method_settings[key] for key in ("votes", "precedents")] == [4, ["hindsight"]]
    assert "signal" not in resolve(TrainSettings, {"env": COINS, "judge": "mapo"}).flat()


def test_from_the_command_line_to_a_resumed_run(cli, model_folder, tmp_path):
    (mine := tmp_path / "mine.py").write_text(
        "def left(episodes):\n"
        "    return [(s, float(s.text == 'left')) for e in episodes for s in e.steps]\n"
    )
    line = f"train --env {COINS} --model {model_folder} --method dr-grpo --judge mine.py:left"
    few = "--updates 1 --set tasks=1 --set eval_episodes=1 --set judge_scale=2 --out run"
    status, _, said = cli(f"{line} {few}")
    run = RunFolder(tmp_path / "run")
    played, [row] = perstep.read(run.path), run.rows()
    assert (status, f"left {row['left_mean']:5.2f}" in said) == (int("grad_norm" not in row), True)
    assert row["score"] == pytest.approx(sum(e.score for e in played) / 4)
    worth = [e.score + 2 * sum(step.text == "left" for step in e.steps) / 3 for e in played]
    given = [[step.advantage for step in e.steps] for e in played]
    assert given == near([[x - sum(worth) / 4] * 3 for x in worth])
    assert gather(run.config, {})["judge"] == [f"{mine}:left"]

    assert "perstep train --resume --out run" in cli("train --resume run")[2]
    assert "cannot resume with judge" in cli("train --resume --out run --judge loops")[2]
    assert "cannot resume with method" in cli("train --resume --out run --method graph")[2]
    cli("train --resume --out run --updates 2 --judge mine.py:left")
    assert len(run.rows()) == 2
    mine.write_text("def left(episodes):\n    return 1 / 0\n")
    assert "ZeroDivisionError: division by zero (mine.py" in cli("train run/config.toml")[2]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"judge": "hindsigth"}, "Did you mean 'hindsight'"),
        ({"judge": 3}, "setting judge"),
        ({"judge": ROOT}, "holds no reward model"),
        ({"judge": ["capo", "hindsight"]}, "two judges are named hindsight"),
        ({"judge": "loops", "judge_scale": [1, 2]}, "one for each of loops"),
        ({"judge": "loops", "method": "prm"}, "--set labels=JUDGE"),
        ({"method": "autolibra"}, "no learn stage.* --judge autolibra"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(model_folder, tmp_path, given, message):
    with pytest.raises(perstep.InputError, match=message):
        perstep.train(env=COINS, model=model_folder, out=tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()
