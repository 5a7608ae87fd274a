"""Runs that learn nothing, and resumes on weights that have changed."""

import json
import shutil
import stat
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import perstep
from perstep.api.weights import fingerprints

from helpers import ROOT, scripted

SMALL = {"updates": 1, "tasks": 2, "samples": 2, "eval_episodes": 2, "dtype": "float32"}
PLAY = {"env": f"{ROOT}/tests/games.py:Echo", "max_tokens": 2}


@pytest.fixture
def base(cli, model_folder):
    return shutil.copytree(model_folder, Path("base").resolve())


def nudge(model):
    weights = {key: value.clone() for key, value in load_file(model / "model.safetensors").items()}
    weights[max(weights)].view(-1)[3] += 0.01
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def labelled(scores):
    return [
        perstep.Episode(
            id=f"e{task}-{n}",
            task=f"t{task}",
            messages=[{"role": "user", "content": f"q{task}"}],
            steps=[{"action": f"a{n}", "feedback": [{"source": "label", "score": score}]}],
            outcome=score,
        )
        for task in range(5)
        for n, score in enumerate(scores)
    ]


def test_a_run_in_which_no_weight_moved_fails_and_can_be_resumed(base):
    flat = {"env": scripted(("go", {}), ("", 1, True, False, {})), "max_tokens": 2}
    summary = perstep.train(**SMALL, **flat, model=base, out="run")
    assert "no weight moved" in summary.failure
    assert json.loads(Path("run/summary.json").read_text())["failure"] == summary.failure
    assert perstep.train(**flat, out="run", resume=True, updates=2).updates == 2


@pytest.mark.parametrize(
    ("method", "scores", "status"),
    [("prm", (1, 0), 2), ("progress-model", (1, 1), 2), ("prm", (1, -1), 0)],
)
def test_labels_of_one_class_are_refused(cli, base, method, scores, status):
    perstep.write(labelled(scores), "rated.jsonl")
    Path("rated.jsonl").chmod(0o600)
    sets = " ".join(f"--set {key}={value}" for key, value in SMALL.items())
    found, _, errors = cli(
        f"train --data rated.jsonl --model base --method {method} {sets} --out run"
    )
    assert (found, "one class" in errors, Path("run").exists()) == (
        status,
        bool(status),
        not status,
    )
    assert status or stat.S_IMODE(Path("run").stat().st_mode) == 0o700


def test_training_resumes_only_on_the_weights_that_it_began_with(base, model_folder):
    perstep.train(**SMALL, **PLAY, model=base, out="run")
    adapter, config = fingerprints({"judge": ["run"]}), Path("run/config.toml").read_text()
    nudge(base)
    with pytest.raises(perstep.InputError, match="weights of model have changed"):
        perstep.train(out="run", resume=True, updates=2)
    assert Path("run/config.toml").read_text() == config
    assert fingerprints({"judge": ["run"]}) != adapter
    shutil.copy(Path(model_folder, "model.safetensors"), base)
    assert perstep.train(out="run", resume=True, updates=2).updates == 2


def test_a_log_is_finished_only_by_the_weights_that_began_it(base):
    given = PLAY | {"model": base, "tasks": 2, "out": "played.jsonl"}
    perstep.write(perstep.run(**given)[:1], "played.jsonl")
    nudge(base)
    with pytest.raises(perstep.InputError, match="weights of model have changed"):
        perstep.run(**given, resume=True)
    assert len(perstep.read("played.jsonl")) == 1


def test_a_run_that_counted_copies_resumes_with_keep_copies(base):
    for name in "ab":
        perstep.write(labelled((1, -1)), f"logs/{name}.jsonl")
    perstep.train(**SMALL, data="logs", model=base, method="prm", out="run", keep_copies=True)
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("keep_copies = true\n", ""))
    with pytest.raises(perstep.InputError, match="keep_copies=true"):
        perstep.train(out="run", resume=True, updates=2)
    assert perstep.train(out="run", resume=True, updates=2, keep_copies=True).updates == 2
