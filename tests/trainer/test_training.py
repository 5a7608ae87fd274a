"""Whole runs, on a tiny model."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import perstep
from perstep.core.outputs import claim_folder
from perstep.trainer.run_folder import RunFolder

import tiny
from helpers import ROOT, scripted

GAMES = ROOT / "tests" / "games.py"


@pytest.fixture(scope="module")
def small(model_folder):
    return {
        "env": f"{GAMES}:Echo",
        "model": model_folder,
        "updates": 4,
        "tasks": 2,
        "samples": 4,
        "max_tokens": 4,
        "eval_episodes": 8,
        "eval_every": 2,
        "learning_rate": 0.003,
        "kl": 0.01,
        "dtype": "float32",
    }


@pytest.fixture(scope="module")
def whole(small, tmp_path_factory):
    return perstep.train(**small, out=tmp_path_factory.mktemp("whole"))


def result(out):
    """Fingerprints of all that a run made, but for its timings."""
    weights = load_file(out / "checkpoints" / "latest.safetensors")
    made = {"weights": b"".join(weights[name].numpy().tobytes() for name in sorted(weights))}
    for path in [*out.rglob("*model.safetensors"), *out.glob("*/*.jsonl")]:
        made[str(path.relative_to(out))] = path.read_bytes()
    rows = [{k: v for k, v in row.items() if "seconds" not in k} for row in RunFolder(out).rows()]
    return {name: zlib.crc32(content) for name, content in made.items()} | dict(enumerate(rows))


def assert_sampled_by(stock, episodes):
    for tokens in (step.tokens for episode in episodes for step in episode.steps):
        expected = tiny.stock_logprobs(stock, tokens.context, tokens.action, tokens.allowed)
        assert tokens.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "method", ["grpo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("graph", "gigpo"))]
)
def test_each_method_learns(small, tmp_path, method):
    larger = {"updates": 25, "tasks": 8, "eval_episodes": 60, "eval_every": 25}
    summary = perstep.train(**small | larger, method=method, out=tmp_path)
    assert summary.after.interval[0] > summary.before.interval[1]


def test_the_run_folder(small, tmp_path, picture):
    perstep.train(**small, out=tmp_path, merge=True)
    names = "adapter checkpoints config.toml curve.png episodes held-out metrics.jsonl model"
    assert sorted(path.name for path in tmp_path.glob("[a-z]*")) == [*names.split(), "summary.json"]
    summary, rows = json.loads((tmp_path / "summary.json").read_text()), RunFolder(tmp_path).rows()
    assert {"success", "interval", "episodes"} <= summary["before"].keys()
    assert [(row["update"], "held_out" in row) for row in rows] == [(1, 0), (2, 1), (3, 0), (4, 1)]
    assert summary["after"] == rows[-1]["held_out"]
    assert rows[0]["kl"] == 0 < rows[1]["kl"]
    held_out = {n: perstep.read(RunFolder(tmp_path).held_out(n)) for n in (0, 2, 4)}
    assert {e.seed for e in held_out[0]}.isdisjoint(e.seed for e in perstep.read(tmp_path))

    assert_sampled_by(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), held_out[4])
    assert_sampled_by(
        merged := AutoModelForCausalLM.from_pretrained(tmp_path / "model"), held_out[4]
    )
    assert_sampled_by(merged, perstep.run(env=small["env"], model=tmp_path, dtype="float32"))
    best = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "checkpoints" / "best")
    assert_sampled_by(best, held_out[summary["best_update"]])
    assert summary["best"]["success"] == max(
        sum(e.success for e in log) / 8 for log in held_out.values()
    )


def test_the_saved_config_repeats_the_run(small, tmp_path):
    perstep.train(
        **small | {"env.free": True}, method="gigpo", gamma=0.5, seed=3, out=tmp_path / "a"
    )
    perstep.train(tmp_path / "a" / "config.toml", out=tmp_path / "b")
    perstep.train(tmp_path / "a" / "config.toml", out=tmp_path / "c", seed=4)
    assert result(tmp_path / "a") == result(tmp_path / "b") != result(tmp_path / "c")


@pytest.mark.parametrize(
    "changes",
    [
        {"lora_rank": 0},
        {"lora_rank": 0, "dtype": "bfloat16", "gradient_checkpointing": True},
        {"dtype": "bfloat16", "epochs": 2, "env.free": True},
        {"model": "flat", "env.free": True},
    ],
    ids=str,
)
def test_every_way_of_training_resumes_exactly(small, tmp_path, changes):
    if changes.get("model"):
        kind, config = tiny.FLAT["llama4-chunked"]
        changes = changes | {"model": tiny.save(tmp_path / "flat", tiny.model(kind, **config))}
    perstep.train(**small | changes, out=tmp_path / "whole")
    perstep.train(**small | changes | {"updates": 2}, out=tmp_path / "parts")
    perstep.train(out=tmp_path / "parts", resume=True, updates=4)
    assert result(tmp_path / "parts") == result(tmp_path / "whole")
    rows = [row for row in RunFolder(tmp_path / "whole").rows() if row["flat_groups"] < 2]
    assert rows[-1]["update"] > 2
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 0.03 for row in rows)
    assert len(perstep.run(env=small["env"], model=tmp_path / "whole", tasks=2)) == 2


@pytest.mark.parametrize("stop", [1, 2])
def test_resuming_inside_or_at_the_end_of_a_pass_over_the_tasks(small, tmp_path, cli, stop):
    """Pitfall: a run resumed at an epoch's boundary trains on nothing."""
    (file := tmp_path / "tasks.jsonl").write_text("\n".join("12345"))
    settings = small | {"env.data": file, "eval_every": 1}
    perstep.train(**settings, out=tmp_path / "whole")
    perstep.train(**settings | {"updates": stop}, out=tmp_path / "parts")
    assert cli("train --resume --out parts --updates 4")[0] == 0
    assert result(tmp_path / "parts") == result(tmp_path / "whole")
    trained = [episode.meta["given"] for episode in perstep.read(tmp_path / "parts")[::4]]
    [held] = {episode.meta["given"] for episode in perstep.read(tmp_path / "parts" / "held-out")}
    assert sorted([*trained, held, held]) == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    file.write_text("\n".join("012345"))
    with pytest.raises(perstep.InputError, match="task file has changed"):
        perstep.train(out=tmp_path / "parts", resume=True, updates=5)


def test_a_crash_at_any_change_to_the_folder_resumes_exactly(small, tmp_path, monkeypatch):
    """Copy the folder before every rename and every flush, as a kill there would leave it."""
    out, crashes = tmp_path / "whole", []
    settings = small | {"updates": 2, "eval_every": 1, "seed": 1}

    def copying(operation):
        def copy_first(*args):
            crashes.append(shutil.copytree(out, tmp_path / str(len(crashes))))
            return operation(*args)

        return copy_first

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        patch.setattr(RunFolder, "append", copying(RunFolder.append))
        assert perstep.train(**settings, out=out).best_update > 0
    assert len(crashes) > 15
    for crashed in crashes:
        if (crashed / "metrics.jsonl").exists():
            with (crashed / "metrics.jsonl").open("a") as file:
                file.write('{"update": ')
        perstep.train(**settings, out=crashed, resume=True)
        assert result(crashed) == result(out), crashed


def test_kill_9_then_resume_gives_the_same_weights(small, tmp_path):
    """Two processes make one run, so neither the tasks' order nor their digest may differ."""
    (file := tmp_path / "tasks.jsonl").write_text("\n".join(f'"{name}"' for name in "abcde"))
    changes = {"updates": 12, "env.free": True, "env.data": file}
    perstep.train(**small | changes, out=tmp_path / "whole")
    command = [
        sys.executable,
        "-m",
        "perstep",
        "train",
        tmp_path / "whole" / "config.toml",
        "--out",
        tmp_path / "killed",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("update  3/"))
        process.kill()
    assert not (tmp_path / "killed" / "summary.json").exists()
    perstep.train(out=tmp_path / "killed", resume=True)
    assert result(tmp_path / "killed") == result(tmp_path / "whole")


def test_only_the_newest_checkpoints_are_kept_and_any_of_them_resumes(small, tmp_path):
    perstep.train(**small, out=tmp_path / "run", keep_checkpoints=3)
    kept, whole = tmp_path / "run" / "checkpoints", result(tmp_path / "run")
    assert sorted(path.stem for path in kept.glob("0*")) == ["000002", "000003", "000004"]
    (kept / "000002.safetensors").replace(kept / "latest.safetensors")
    perstep.train(out=tmp_path / "run", resume=True, keep_checkpoints=1)
    assert (result(tmp_path / "run"), list(kept.glob("0*"))) == (whole, [])


@pytest.mark.parametrize("share", [0.01, 0.6])
def test_a_full_disk_leaves_the_last_checkpoint_whole(small, whole, tmp_path, cli, share):
    """The kernel refuses to let a file grow: at the next log, or in mid-checkpoint."""
    perstep.train(**small | {"updates": 2}, out=(folder := RunFolder(tmp_path / "full")).path)
    saved, limits = folder.checkpoint.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(saved)), limits[1]))
    try:
        status, _, error = cli("train --resume --out full --updates 4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "To continue" in error, "too large" in error) == (2, True, True)
    assert (folder.checkpoint.read_bytes(), list(folder.path.rglob("*.new"))) == (saved, [])
    perstep.train(out=folder.path, resume=True, updates=4)
    assert result(folder.path) == result(Path(whole.out))


def test_ctrl_c_goes_back_to_the_checkpoint_and_leaves_a_usable_model(small, tmp_path, monkeypatch):
    settings = small | {"env": f"{GAMES}:Interrupts", "eval_every": 99}
    monkeypatch.setitem(os.environ, "PRESS_CTRL_C", "1")
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may ignore it
    with pytest.raises(KeyboardInterrupt):
        perstep.train(**settings, out=tmp_path / "stopped")
    signal.signal(signal.SIGINT, inherited)
    assert len(RunFolder(tmp_path / "stopped").rows()) == 1
    ended = perstep.train(
        out=shutil.copytree(tmp_path / "stopped", tmp_path / "ended"), resume=True, updates=1
    )
    assert ended.after == perstep.train(**settings | {"updates": 1}, out=tmp_path / "one").after
    assert RunFolder(tmp_path / "ended").held_out(1).exists()
    assert (tmp_path / "stopped" / "adapter" / "adapter_model.safetensors").exists()
    perstep.train(out=tmp_path / "stopped", resume=True)
    perstep.train(**settings, out=tmp_path / "whole")
    assert result(tmp_path / "stopped") == result(tmp_path / "whole")


def test_a_run_folder_is_never_overwritten_or_changed_into_another_run(small, tmp_path):
    perstep.train(**small | {"updates": 2}, out=tmp_path)
    before = result(tmp_path), (tmp_path / "config.toml").read_text()
    refused = [
        (small, "never overwritten"),
        ({"resume": True, "seed": 1}, "seed = 1: the run has 0"),
        ({"resume": True, "env.free": True}, "env.free"),
        ({"resume": True, "max_context": 99}, "max_context = 99"),
        ({"resume": True, "updates": 1}, "already made 2"),
    ]
    for arguments, message in refused:
        with pytest.raises(perstep.InputError, match=message):
            perstep.train(**arguments, out=tmp_path)
    with claim_folder(tmp_path), pytest.raises(perstep.InputError, match="another command"):
        perstep.train(out=tmp_path, resume=True)
    with pytest.raises(perstep.InputError, match="not empty"):
        perstep.train(**small, out=tmp_path / "episodes", resume=True)
    assert (result(tmp_path), (tmp_path / "config.toml").read_text()) == before


def test_an_environment_that_never_works_stops_the_run_and_leaves_the_name_free(small, tmp_path):
    with pytest.raises(perstep.InputError, match=r"none of 8 episodes .* reset must return"):
        perstep.train(**small | {"env": scripted("hi")}, out=tmp_path)
    assert perstep.train(**small | {"updates": 0}, out=tmp_path).updates == 0


def test_training_goes_on_from_an_earlier_run(small, whole, tmp_path):
    second = perstep.train(**small | {"model": whole.out}, out=tmp_path / "b")
    assert second.before == whole.after
    assert next(row["kl"] for row in RunFolder(tmp_path / "b").rows() if "kl" in row) == 0


def test_pickled_weights_are_never_loaded(small, tmp_path):
    tiny.save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(perstep.InputError, match="safetensors"):
        perstep.run(env=small["env"], model=tmp_path)
