"""Training that starts its own vLLM. `vllm_stand_in.py` stands in for the command."""

import json
import os
import shlex
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm_stand_in

import perstep
from perstep.config.resolve import resolve
from perstep.core.errors import InputError
from perstep.core.settings import Compute, TrainSettings
from perstep.engine.core import Engine
from perstep.models.server import own_vllm, vllm_command

import tiny
from games import Coins
from processes import server_of, usual_signals
from samplers import Sampler
from servers import quick  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("quick"),
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]

SMALL = {"updates": 2, "tasks": 2, "eval_episodes": 2, "learning_rate": 0.01, "max_tokens": 3}
FAILS = "echo 'ValueError: too little memory'; exit 1"


class Behind(Sampler):
    """Samples for the stand-in, and begins afresh each time that it starts."""

    def answer(self, route, body):
        if route != "/start":
            return super().answer(route, body)
        with self._lock:
            self.folder, self.takes_adapters = body["model"], not body["no_adapters"]
            length = body["max_model_len"]
            self.max_context, self.is_asleep = int(length) if length.isdigit() else None, False
            self.restart()
        return 200, ""


@pytest.fixture
def installed(model_folder):
    """Makes an environment whose `vllm` is the script that is given, or else the stand-in."""

    def install(home, script=None):
        stand_in = shlex.join([sys.executable, "-S", vllm_stand_in.__file__, sampler.url])
        script = script or f'exec {stand_in} "$@"'
        (home / "bin").mkdir(parents=True, exist_ok=True)
        (home / "bin" / "vllm").write_text(f"#!/bin/sh\n{script}\n")
        (home / "bin" / "vllm").chmod(0o700)
        return home

    with Behind(model_folder, "vllm") as sampler:
        yield install


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("perstep.models.server.vllm_process.POLL_SECONDS", 0.02)

    def run(**given):
        env = {"name": "games:Coins", "free": True}
        perstep.train(env=env, model=model_folder, out=tmp_path / "run", **SMALL | given)
        lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    return run


@pytest.fixture
def on_a_gpu(monkeypatch, tmp_path):
    """As if there were a GPU, and the `vllm` in the folder that is returned were importable."""
    monkeypatch.setattr(own_vllm, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(vllm_command, "is_installed", lambda: True)
    monkeypatch.setattr(vllm_command, "_program", lambda _: [str(tmp_path / "env/bin/vllm")])
    return tmp_path / "env"


def test_a_server_that_dies_is_restarted_and_the_run_resumes_without_it(
    train, installed, tmp_path, caplog
):
    compute = {"vllm": installed(tmp_path / "env"), "vllm_args": ["--die-after", 45]}
    rows = train(compute=compute)
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert [row.get("failed", 0) for row in rows] == [0, 0]
    assert "is being restarted" in caplog.text
    assert "/sleep" not in (tmp_path / "run" / "vllm.log").read_text()
    assert (server_of(os.getpid()), (tmp_path / "run" / "sampler").exists()) == (None, False)
    installed(tmp_path / "env", FAILS)
    assert len(train(resume=True, updates=3, compute={"vllm": False})) == 3


def test_by_default_a_gpu_gets_a_server_that_sleeps_between_batches(
    train, installed, on_a_gpu, tmp_path, capsys
):
    installed(on_a_gpu)
    rows = train()
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    routes = (tmp_path / "run" / "vllm.log").read_text().split()
    turns = [route for route in routes if route in ("/sleep", "/wake_up")]
    assert turns == ["/sleep", "/wake_up"] * 3 + ["/sleep"]
    assert capsys.readouterr().err.count("Starting vLLM") == 1
    assert "compute" not in tomllib.loads((tmp_path / "run" / "config.toml").read_text())


def test_with_staleness_it_stays_awake(train, installed, on_a_gpu, tmp_path):
    installed(on_a_gpu)
    rows = train(compute={"vllm": True, "staleness": 1})
    assert [row.get("staleness", 0) for row in rows] == [0, 1]
    assert "/sleep" not in (tmp_path / "run" / "vllm.log").read_text()


@pytest.mark.parametrize(
    ("script", "args", "cause"),
    [
        (FAILS, "", "too little memory"),
        (None, "--no-adapters", "did not take the new weights"),
        (None, "--max-model-len 100", "only 100 tokens"),
    ],
    ids=["dies", "refuses the adapter", "is cramped"],
)
def test_by_default_the_engine_samples_if_vllm_cannot(
    train, installed, on_a_gpu, tmp_path, caplog, script, args, cause
):
    installed(on_a_gpu, script)
    assert len(train(compute={"vllm_args": args})) == 2
    assert cause in caplog.text
    assert str(tmp_path / "run" / "vllm.log") in caplog.text
    assert server_of(os.getpid()) is None


def test_one_that_was_asked_for_must_start_and_the_name_stays_free(train, installed, tmp_path):
    with pytest.raises(InputError, match="did not start: ValueError: too little memory") as error:
        train(compute={"vllm": installed(tmp_path / "env", FAILS)})
    output = Path(str(error.value).rpartition(" is in ")[2])
    assert "too little memory" in output.read_text()
    output.unlink()
    assert len(train()) == 2


@pytest.mark.parametrize(("name", "ending"), [("INT", KeyboardInterrupt), ("TERM", SystemExit)])
def test_a_run_that_is_stopped_while_it_loads_leaves_nothing(
    train, installed, tmp_path, name, ending
):
    home = installed(tmp_path / "env", f"kill -{name} $PPID; sleep 600; true")
    with usual_signals(), pytest.raises(ending):
        train(compute={"vllm": home})
    assert server_of(os.getpid()) is None
    assert len(train()) == 2


@pytest.mark.parametrize(
    ("given", "is_wanted"),
    [
        ({}, True),
        ({"quantize": "nf4"}, False),
        ({"temperature": 2.5}, False),
        ({"top_p": 0.9}, False),
        ({"compute": {"vllm": False}}, False),
        ({"compute": {"learners": 1}}, False),
        ({"compute": {"sampler": "http://127.0.0.1:1"}}, False),
    ],
)
def test_which_runs_start_one_by_default(on_a_gpu, given, is_wanted):
    assert own_vllm.is_wanted(tiny.engine(), TrainSettings(**given)) == is_wanted


def test_by_default_it_needs_both_a_gpu_and_vllm(monkeypatch):
    monkeypatch.setattr(vllm_command, "is_installed", lambda: True)
    assert not own_vllm.is_wanted(tiny.engine(), TrainSettings())
    monkeypatch.setattr(vllm_command, "is_installed", lambda: False)
    monkeypatch.setattr(own_vllm, "_is_on_gpu", lambda _: True)
    assert not own_vllm.is_wanted(tiny.engine(), TrainSettings())
    with pytest.raises(InputError, match="not installed here"):
        own_vllm.is_wanted(tiny.engine(), TrainSettings(compute={"vllm": True}))


def flag(command, name):
    return command[command.index(name) + 1] if name in command else None


@pytest.mark.parametrize(("rank", "accepted"), [(0, None), (4, "8"), (16, "16"), (17, "32")])
def test_the_flags_follow_the_run(model_folder, rank, accepted):
    compute = Compute(vllm=True, staleness=2, vllm_args="--enforce-eager")
    settings = TrainSettings(model=model_folder, dtype="bfloat16", compute=compute)
    command = vllm_command.command(Engine.load(settings, rank), settings, sleeps=False)
    names = "serve --dtype --max-model-len --max-lora-rank --max-loras".split()
    expected = [model_folder, "bfloat16", "auto", accepted, accepted and "3"]
    assert [flag(command, name) for name in names] == expected
    assert command[-1] == "--enforce-eager"


def test_an_adapter_is_served_on_its_base_at_its_own_rank(model_folder, tmp_path):
    Engine.load(TrainSettings(model=model_folder), 20).save(tmp_path / "adapter")
    settings = TrainSettings(model=tmp_path / "adapter", max_context=10**6)
    command = vllm_command.command(Engine.load(settings, 4), settings, sleeps=False)
    names = ("serve", "--max-lora-rank", "--max-model-len")
    assert [flag(command, name) for name in names] == [model_folder, "32", "2048"]


@pytest.mark.parametrize(
    ("sleeps", "memory", "share"), [(True, None, "0.6"), (False, None, "0.38"), (False, 0.3, "0.3")]
)
def test_it_gets_the_learners_gpu_less_the_learners_state(monkeypatch, sleeps, memory, share):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (63, 80))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    engine, settings = tiny.engine(), TrainSettings(compute={"vllm_memory": memory})
    engine.network.device = torch.device("cuda:1")
    engine.weights = {"one": SimpleNamespace(nbytes=1)}
    command = vllm_command.command(engine, settings, sleeps)
    assert flag(command, "--gpu-memory-utilization") == share
    assert ("--enable-sleep-mode" in command) == sleeps
    assert vllm_command.variables(engine, settings)["CUDA_VISIBLE_DEVICES"] == "6"


def test_the_settings_are_saved_in_full_and_name_no_other_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"compute.vllm": "env", "compute.vllm_args": "--seed 1"}
    plain, config = (resolve(TrainSettings, {"env": Coins} | own) for own in ({}, given))
    saved = {"vllm": str(tmp_path / "env"), "vllm_args": ["--seed", "1"]}
    assert tomllib.loads(config.toml())["compute"] == saved
    assert config.fingerprint() == plain.fingerprint()
