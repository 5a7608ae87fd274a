"""`perstep compare`, on a tiny model."""

import json
import re
import tomllib
from pathlib import Path

import pytest

import perstep
from perstep.api import training
from perstep.api.contestants import contestants, trials_of
from perstep.cli.compare import _with_settings
from perstep.config.resolve import resolve
from perstep.core.settings import TrainSettings
from perstep.trainer.curves import curve_of
from perstep.trainer.run_folder import RunFolder

from games import Echo, ForkedCoins
from helpers import ROOT
from manual import shown

SMALL = {"tasks": 2, "eval_episodes": 4, "dtype": "float32"}


@pytest.fixture
def command(model_folder):
    sets = " ".join(f"--set {key}={value}" for key, value in SMALL.items())
    return f"compare --env {ROOT}/tests/games.py:Echo --model {model_folder} {sets} --out c"


def config(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def tasks(folder, part):
    return [episode.task for episode in perstep.read(Path(folder, part))]


def test_methods_get_the_same_tasks_and_loss_and_finished_runs_give_the_same(cli, command):
    methods = "--method grpo --method 'gigpo gamma=0.5' --seeds 2 --updates 2"
    status, out, errors = cli(f"{command} {methods} --json")
    assert status == 0, errors
    found = json.loads(out)["methods"]
    assert list(found) == ["grpo", "gigpo gamma=0.5"]
    assert [point[1] for point in found["grpo"]["curves"]["1"]] == [0, 8, 16]
    grpo, gigpo = "c/grpo/seed-1", "c/gigpo_gamma=0_5/seed-1"
    for part in ("episodes", "held-out"):
        assert tasks(grpo, part) == tasks(gigpo, part) != tasks("c/grpo/seed-0", part)
    assert (config(grpo)["kl"], config(grpo)["agg"], config(gigpo)["gamma"]) == (
        0,
        "token-mean",
        0.5,
    )
    assert json.loads(Path("c/comparison.json").read_text())["methods"] == found
    assert Path("c/curves.png").read_bytes().startswith(b"\x89PNG")

    again = json.loads(cli("compare c/grpo c/gigpo_gamma=0_5 --json")[1])["methods"]
    assert list(again.values()) == list(found.values())
    status, out, _ = cli("compare c")
    assert (status, "Held-out success, with 95% intervals" in out) == (0, True)


def test_it_resumes_and_refuses_another_setting(cli, command, monkeypatch):
    assert cli(f"{command} --method grpo --seeds 1 --updates 1")[0] == 0
    started, start = [], training.start
    monkeypatch.setattr(
        training, "start", lambda *a, **k: started.append(a[2].path) or start(*a, **k)
    )
    assert cli(f"{command} --method grpo --seeds 2 --updates 1")[0] == 0
    assert [path.name for path in started] == ["seed-1"]
    assert cli(f"{command} --method grpo --seeds 1 --updates 2")[0] == 0
    assert len(RunFolder(Path("c/grpo/seed-0")).rows()) == 2
    status, _, errors = cli(f"{command} --method grpo --seeds 1 --updates 2 --set samples=3")
    assert (status, "cannot resume with samples" in " ".join(errors.split())) == (2, True)
    assert "cannot resume" in cli(f"{command} --method grpo --seeds 1 --updates 2 --own-losses")[2]


def test_tuning_takes_the_best_trial_on_other_tasks(model_folder, tmp_path):
    given = {"env": Echo, "model": model_folder, "updates": 3, "learning_rate": 0.01} | SMALL
    result = perstep.compare(["graph"], seeds=1, trials=2, out=tmp_path, **given)
    trials = [RunFolder(path) for path in sorted(tmp_path.glob("tuning/graph/*"))]
    rates = [config(trial.path)["learning_rate"] for trial in trials]
    returns = [sum(row["score"] for row in trial.rows()) for trial in trials]
    assert rates == [0.0025, 0.04]
    assert result.methods["graph"].settings["learning_rate"] == rates[returns.index(max(returns))]
    seen = tasks(trials[0].path, "episodes") + tasks(trials[0].path, "held-out")
    assert not {*seen} & {*tasks(tmp_path / "graph/seed-0", "held-out")}
    assert list(perstep.compare(runs=[tmp_path]).methods) == ["graph"]
    longer = perstep.compare(["graph"], seeds=1, trials=2, out=tmp_path, **given | {"updates": 4})
    assert longer.methods["graph"].settings == result.methods["graph"].settings | {"updates": 4}
    assert len(trials[0].rows()) == 3


def test_each_method_has_as_many_trials():
    entries = contestants(["grpo", "gigpo"], {"env": Echo}, same_loss=True)
    grpo, gigpo = (trials_of(entry, 4, {"gamma": [0.5, 0.9]}) for entry in entries)
    assert (len(grpo), len({trial["learning_rate"] for trial in grpo})) == (4, 4)
    assert [trial["gamma"] for trial in gigpo] == [0.5, 0.5, 0.9, 0.9]
    assert (grpo[0]["learning_rate"], grpo[-1]["learning_rate"]) == (2e-5, 2.4e-4)
    assert trials_of(entries[1], 2, {"gamma": [0.5, 0.9]}) == [{"gamma": 0.5}, {"gamma": 0.9}]


def test_finished_runs_count_on_shared_evaluations_and_differences_are_named(
    model_folder, tmp_path, caplog
):
    given = {"env": Echo, "model": model_folder, "updates": 2} | SMALL
    perstep.train(method="grpo", eval_every=1, out=tmp_path / "a", **given)
    perstep.train(method="gigpo", eval_every=2, samples=2, out=tmp_path / "b", **given)
    found = perstep.compare(runs=[tmp_path]).methods
    assert [point.episodes for point in found["grpo"].curves[0]] == [0, 16]
    assert "also differ in samples." in caplog.text
    assert "losses differ in agg, " in caplog.text


def test_the_rival_that_the_docs_give_for_a_loss_differs_in_the_loss_alone(tmp_path):
    (tmp_path / "mine.py").write_text(shown("extending", "python", "soft_gate"))
    [rival] = re.findall(r"--method '(grpo .*?)'", (ROOT / "docs/comparing.md").read_text())
    methods = dict(map(_with_settings, [rival, f"{tmp_path}/mine.py:soft_gate"]))

    entries = contestants(methods, {"env": Echo}, same_loss=True)

    grpo, mine = (resolve(TrainSettings, entry.settings).flat() for entry in entries)
    assert {key for key in grpo.keys() & mine.keys() if grpo[key] != mine[key]} == {"method"}
    assert grpo["kl"] == grpo["entropy"] == grpo["barrier"] == 0


def test_recipes_that_differ_only_in_their_loss_keep_it():
    grpo, gspo, gigpo = contestants(["grpo", "gspo", "gigpo"], {"env": Echo, "gamma": 0.5}, True)
    assert (grpo.settings.keys(), gspo.settings.keys()) == (
        {"env", "method", "tasks", "updates"},
    ) * 2
    assert (gigpo.settings["kl"], gigpo.settings["gamma"]) == (0, 0.5)
    assert "kl" not in contestants(["gigpo"], {"env": Echo}, same_loss=False)[0].settings


def test_a_branch_is_charged_for_its_own_steps(model_folder, tmp_path):
    given = {"env": ForkedCoins, "model": model_folder, "updates": 1} | SMALL
    perstep.train(method="portool", out=tmp_path, **given)
    episodes = perstep.read(tmp_path / "episodes")
    steps = sum(len(episode.own_steps) for episode in episodes)
    assert steps < 3 * len(episodes)
    assert curve_of(RunFolder(tmp_path), "score", "held-out")[1].episodes == pytest.approx(
        steps / 3
    )


def test_eval_of_a_run_folder_is_of_its_last_held_out_episodes(cli, model_folder):
    summary = perstep.train(env=Echo, model=model_folder, updates=1, out="run", **SMALL)
    status, out, errors = cli("eval run --json")
    assert (status, json.loads(out)["episodes"]) == (0, summary.after.episodes)
    assert "held-out/000001.jsonl" in errors
    assert json.loads(cli("eval run/episodes --json")[1])["episodes"] == 8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give a list of methods"),
        ("--method grpo --method grpo", "same name"),
        ("--method grpo --method nonesuch", "nonesuch"),
        ("--method grpo --set gama=1", "gama"),
        ("--method grpo --set seed=1", "seed is no setting here"),
        ("--method grpo --seeds 0", "seeds"),
        ("--method grpo --on test", "held-out"),
        ("--method grpo --updates 0", "would train no policy"),
        ("--method gigpo --tune gamma=[0.5,0.9] --trials 3", "must be a multiple"),
        ("--method gigpo --tune gamma=[0.5,0.9]", "tune needs trials"),
        ("--method grpo --tune gamma=[0.5] --trials 1", "cannot tune gamma"),
        ("--method grpo --workers 2 --set compute.learners=1", "leave compute.learners out"),
        ("--method grpo elsewhere", "compared as they are"),
    ],
)
def test_bad_input_is_refused_before_any_run(cli, command, flags, cause):
    status, _, errors = cli(f"{command} {flags}")
    assert (status, cause in " ".join(errors.split())) == (2, True), errors
    assert not Path("c").exists()


def test_a_folder_without_runs_is_refused(cli):
    assert "is no run folder" in cli("compare .")[2]
