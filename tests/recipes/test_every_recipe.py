"""Every credit recipe trains, and those that steer play do what sets them apart."""

import json
import shutil
from functools import cache

import pytest

import perstep
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import CreditStage
from perstep.pipeline.recipe_files import builtin, find
from perstep.trainer.context import Context
from perstep.trainer.learner import Learner
from perstep.trainer.objectives.loss_mask import LossMask
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT, advantages, episode, near

NEED_ANNOTATIONS = ["chatr1", "guide", "matchtir", "stepsearch", "waypoints"]
STEERING = ["at2po", "vineppo", "dapo", "t2po", "curriculum", "stepcoder", "ppo", "gae-token"]
STEERING += ["graph-shared"]


@pytest.fixture(scope="module")
def small(model_folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("tasks") / "tasks.json"
    file.write_text(json.dumps([{"id": n, "solution": ["left"] * 3} for n in range(3)]))
    return {
        "env": f"{ROOT}/tests/games.py:ForkedCoins",
        "model": model_folder,
        "env.data": file,
        "updates": 2,
        "tasks": 2,
        "samples": 4,
        "eval_episodes": 1,
        "learning_rate": 0.003,
        "dtype": "float32",
    }


@pytest.fixture(scope="module")
def trained(small, tmp_path_factory):
    @cache
    def train(method, **changes):
        out = tmp_path_factory.mktemp("run")
        perstep.train(**small | changes, method=method, out=out)
        return RunFolder(out)

    return train


def is_plain(recipe):
    """Recipes of other families, and those that ask a helper model, have tests of their own."""
    return recipe.family == "credit" and "chat" not in Pipeline(recipe, learns=True).resources


@pytest.mark.parametrize("name", [recipe.name for recipe in builtin() if is_plain(recipe)])
def test_it_trains(trained, name):
    game = "AnnotatedCoins" if name in NEED_ANNOTATIONS else "ForkedCoins"
    folder = trained(name, tasks=3, env=f"{ROOT}/tests/games.py:{game}")
    assert [row["failed"] for row in folder.rows()] == [0, 0]
    assert any(row.get("grad_norm") for row in folder.rows())
    assert any(step.advantage for e in perstep.read(folder.path) for step in e.own_steps)


JUDGED = {
    "igpo": "info_gain",
    "a2tgpo": "info_gain",
    "tips": "answer_logprob",
    "siop": "self_consistency",
    "grad2reward": "verdict_attribution",
    "attrimem": "memory_attribution",
    "vsrm": "accuracy",
    "step-pruner": "step_count",
    "stepsearch": "retrieval_gain",
    "waypoints": "waypoints",
    "matchtir": "call_match",
    "pav-rollouts": "prover",
    "formal-reward": "formal",
}


@pytest.mark.parametrize(("name", "judge"), JUDGED.items())
def test_the_signal_that_it_reads_is_its_judges(trained, name, judge):
    """The credit of the run follows from the judge's feedback, and changes with it."""
    game = "AnnotatedCoins" if name in NEED_ANNOTATIONS else "ForkedCoins"
    game = "Sums" if judge == "formal" else game
    folder = trained(name, tasks=3, env=f"{ROOT}/tests/games.py:{game}")
    log = perstep.read(folder.episodes(1))
    recipe = find(name)
    credit = [stage for stage in recipe.stages if isinstance(stage, CreditStage)]
    alone = Pipeline(recipe.model_copy(update={"stages": credit}), learns=False)
    [stage] = alone.stages(alone.choose({}), Context())

    def estimated(episodes):
        return stage(perstep.Data(episodes), Context()).episodes

    def given(episodes):
        return [step.advantage for episode in episodes for step in episode.own_steps]

    verdicts = [f for e in log for step in e.steps for f in step.feedback if f.source == judge]
    assert verdicts
    assert None not in [*given(log), *(verdict.score for verdict in verdicts)]
    assert given(estimated(log)) == pytest.approx(given(log))
    for place, verdict in enumerate(verdicts):
        verdict.score, verdict.meta = verdict.score - 100 * (place % 5), {}
    assert given(estimated(log)) != pytest.approx(given(log))


@pytest.mark.parametrize("name", ["igpo", "siop", "grad2reward"])
def test_given_a_model_its_judge_runs_on_a_log(trained, model_folder, name):
    log = perstep.read(trained(name, tasks=3, env=f"{ROOT}/tests/games.py:ForkedCoins").episodes(1))
    expected = [[step.advantage for step in episode.steps] for episode in log]
    for judged in (*log, *(step for e in log for step in e.steps)):
        judged.feedback = []
    assert advantages(log, name, model=model_folder, dtype="float32") == near(expected, 2e-3)


@pytest.mark.parametrize(
    ("name", "branches", "steps"),
    [
        ("grpo", 0, 0),
        ("vineppo", 8 * 3 * 9, 8 * (3 + 2 + 1) * 9),
        ("tl-grpo", 8 * 3 * 3, 8 * 3 * 3),
        ("portool", 2 * 2 * 2, 2 * 2 * (2 + 1)),
        ("murphy", 2 * 2 * 6, 2 * 6 * (2 + 1)),
    ],
)
def test_metrics_count_all_that_was_played_and_the_success_of_the_roots(
    trained, name, branches, steps
):
    row, plain = trained(name).rows()[0], trained("grpo").rows()[0]
    assert (row["episodes"], row["branches"], row["steps"]) == (8 + branches, branches, 24 + steps)
    assert (row["success"], row["score"]) == (plain["success"], plain["score"])


@pytest.mark.parametrize("name", ["at2po", "tl-grpo"])
def test_each_sampled_step_is_trained_once(trained, name, monkeypatch):
    asked, learn = [], Learner.learn

    def spy(self, data, objectives):
        asked.extend(LossMask(data.episodes, self.engine).requests)
        return learn(self, data, objectives)

    monkeypatch.setattr(Learner, "learn", spy)
    folder = trained(name, updates=1)
    held = sum(len(episode.steps) for episode in perstep.read(folder.path))
    assert len(asked) == folder.rows()[0]["steps"] < held


def test_rstar2_learns_from_half_of_what_it_played(trained):
    folder = trained("rstar2", samples=32, updates=1)
    [row], kept = folder.rows(), perstep.read(folder.path)
    assert (row["episodes"], row["resample_on_correct_dropped"], len(kept)) == (64, 32, 32)


def test_an_update_whose_groups_are_all_dropped_changes_nothing(small, cli, tmp_path):
    line = f"train --method rstar2 --env {small['env']} --model {small['model']} --out run"
    sets = "--updates 1 --set temperature=1e-6 --set tasks=1 --set samples=2 --set eval_episodes=1"
    assert cli(f"{line} {sets}")[0] == 1
    [row] = RunFolder(tmp_path / "run").rows()
    assert (row["informative_dropped"], "grad_norm" in row) == (2, False)


@pytest.mark.parametrize(
    ("name", "changes", "count"),
    [
        ("dapo", {"samples": 2, "tasks": 8}, "groups_dropped"),
        ("dapo", {"length_limit": 2, "length_buffer": 1}, "overlong_penalised"),
        ("t2po", {}, "redrawn"),
        ("curriculum", {"tasks": 4}, "revisited"),
        ("stepcoder", {}, "steps_given"),
    ],
)
def test_each_filter_is_at_work(trained, name, changes, count):
    assert sum(row[count] for row in trained(name, **changes).rows()) > 0


@pytest.mark.parametrize("name", STEERING)
def test_it_resumes_exactly_from_a_checkpoint_behind_the_logs(trained, name, tmp_path):
    """As after a kill: the third update is on disk, and the checkpoint is the second's."""
    whole, stopped = trained(name, updates=3), trained(name)
    killed = RunFolder(shutil.copytree(whole.path, tmp_path / "killed"))
    shutil.copy(stopped.checkpoint, killed.checkpoint)
    perstep.train(out=killed.path, resume=True)
    for made in ("adapter/adapter_model.safetensors", "episodes/000003.jsonl"):
        assert (killed.path / made).read_bytes() == (whole.path / made).read_bytes()


@pytest.mark.parametrize("name", ["at2po", "vineppo", "tl-grpo"])
def test_on_a_log_live_stages_are_skipped_and_the_credit_is_the_runs(trained, name):
    log = perstep.read(trained(name).episodes(1))
    assert advantages(log, name) == [[step.advantage for step in e.steps] for e in log]


@pytest.mark.parametrize(
    ("spelt", "name"),
    {
        "TL_GRPO": "tl-grpo",
        "reinforce_pp": "reinforce++",
        "Dr. GRPO": "dr-grpo",
        "A²TGPO": "a2tgpo",
        "bi-level-gae": "bilevel-gae",
        "gae": "gae-turn",
        "token GAE": "gae-token",
        "oprl": "istar",
        "gated": "g-ra",
    }.items(),
)
def test_names_may_be_spelt_as_papers_and_files_do(spelt, name):
    assert find(spelt).name == name


def test_no_name_leads_to_another_recipe_and_a_misspelt_one_gets_advice():
    for recipe in builtin():
        assert {find(n).name for n in (recipe.name, *recipe.aliases, *recipe.covers)} == {
            recipe.name
        }
    with pytest.raises(perstep.InputError, match="Did you mean 'oprl'"):
        find("oprll")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("worst-turn", {"env.pay": 0, "signal": "reward"}, "the method found nothing to credit"),
        ("graph", {"env.pay": 1e-9, "env.prize": 0}, "scale the rewards up"),
        ("grpo", {"temperature": 1e-6}, "no task's episodes differ"),
        ("over-turn-masking", {"max_steps": 2}, "filters left no step"),
        ("grpo", {}, None),
    ],
)
def test_an_update_that_learns_nothing_says_why(small, tmp_path, caplog, name, changes, cause):
    perstep.train(**small | changes | {"updates": 1, "tasks": 3}, method=name, out=tmp_path / "run")
    assert cause in caplog.text if cause else "learned nothing" not in caplog.text


def test_advantages_beyond_float32_are_refused(small, tmp_path):
    with pytest.raises(perstep.InputError, match="scale the rewards down"):
        perstep.train(**small | {"env.pay": 1e30}, out=tmp_path / "run")


def test_rollout_stages_come_first(tmp_path):
    (file := tmp_path / "a.toml").write_text('stages = [{learn = "policy"}, {rollout = "a:b"}]')
    with pytest.raises(perstep.InputError, match="must come before all others"):
        advantages([episode(1)], str(file))
