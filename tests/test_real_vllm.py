"""`perstep train` against a real vLLM on a CPU. `make test-vllm` installs one and runs these."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx2
import pytest

import perstep
from perstep.core.settings import Compute, TrainSettings
from perstep.engine.core import Engine
from perstep.models.server import vllm_command
from perstep.models.server.sampler_client import SamplerClient
from perstep.models.server.sampling import sampler_of
from perstep.models.server.vllm_process import VllmProcess

import tiny
from games import Coins
from processes import eventually, members, server_of

HOME = os.environ.get("PERSTEP_TEST_VLLM")
pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not HOME, reason="run `make test-vllm`")]

# The CPU build dies on a seeded request in a chunked prefill.
ARGS = "--enforce-eager --no-enable-chunked-prefill --max-num-batched-tokens 2048"
ARGS += " --kv-cache-memory-bytes 300000000"
COMPUTE = {"vllm": HOME, "vllm_args": ARGS}
SMALL = {"updates": 3, "tasks": 3, "eval_episodes": 2, "learning_rate": 0.003, "max_tokens": 3}
SMALL |= {"dtype": "float32", "device": "cpu", "max_context": 512, "temperature": 0.7}
WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128}  # as its kernels need


@pytest.fixture(autouse=True)
def _on_a_cpu(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@pytest.fixture
def model(tmp_path):
    return tiny.save(tmp_path / "model", tiny.model(**WIDE))


def rows_in(run):
    lines = path.read_text().splitlines() if (path := run / "metrics.jsonl").exists() else []
    return list(map(json.loads, lines))


def widest_gap(run):
    """The weights must have moved, or a stale server would pass."""
    assert not any(row.get("failed") for row in rows_in(run))
    rows = [row for row in rows_in(run) if row.get("grad_norm")]
    assert len(rows) >= 2
    print("logprob_gap:", [row["logprob_gap"] for row in rows])
    return max(row["logprob_gap"] for row in rows)


def command(model, run, **given):
    settings = SMALL | {f"compute.{key}": value for key, value in COMPUTE.items()} | given
    words = [f"--set={key}={value}" for key, value in settings.items()]
    env = ["--env", "games:Coins", "--set", "env.free=true"]
    return [sys.executable, "-m", "perstep", "train", *env, "--model", model, "--out", run, *words]


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_training_survives_a_killed_server_and_leaves_no_process(model, tmp_path, lora_rank):
    run = tmp_path / "run"
    with subprocess.Popen(command(model, run, updates=6, lora_rank=lora_rank)) as training:
        eventually(lambda: len(rows_in(run)) >= 2 or training.poll() is not None)
        first, first_group = server_of(training.pid)
        os.kill(first, signal.SIGKILL)
        _, second_group = eventually(lambda: server_of(training.pid, other_than=first), 60)
    assert training.returncode == 0
    assert (len(rows_in(run)), widest_gap(run) < 1e-3) == (6, True)
    assert eventually(lambda: not members(first_group) + members(second_group), 30)
    assert not (run / "sampler").exists()


def test_a_killed_trainer_leaves_no_process_and_no_port_was_open(model, tmp_path):
    run = tmp_path / "run"
    with subprocess.Popen(command(model, run, updates=1000)) as training:
        try:
            eventually(lambda: rows_in(run) or training.poll() is not None)
            _, group = server_of(training.pid)
            addresses = listening(members(group))
        finally:
            training.kill()
    assert addresses <= {"0100007F"}  # 127.0.0.1, as the kernel writes it
    assert eventually(lambda: not members(group), 30)


def listening(pids):
    links = {str(link.resolve()) for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return {
        row[1].partition(":")[0]
        for row in rows
        if row[3] == "0A" and any(link.endswith(f"socket:[{row[9]}]") for link in links)
    }


def test_a_pretrained_model_samples_in_turns_with_sleep(tmp_path, monkeypatch, caplog):
    """On a CPU the routes of sleep mode pause the server, and free nothing."""
    on_a_cpu = vllm_command.command
    monkeypatch.setattr("perstep.models.server.own_vllm._is_on_gpu", lambda _: True)
    monkeypatch.setattr(vllm_command, "command", lambda *given: on_a_cpu(*given[:2], False))
    settings = SMALL | {"updates": 2, "learning_rate": 1e-3, "max_context": None}
    compute = COMPUTE | {"vllm_args": f"{ARGS} --max-num-batched-tokens 8192"}
    perstep.train(env=partial(Coins, free=True), out=tmp_path / "run", compute=compute, **settings)
    assert widest_gap(tmp_path / "run") < 1e-3
    assert "tokens of context, so longer episodes are cut" in caplog.text
    output = (tmp_path / "run" / "vllm.log").read_text()
    assert (output.count("to fall asleep"), output.count("to wake up")) == (4, 3)


def test_the_adapter_of_a_wrapped_checkpoint_takes_effect(tmp_path, monkeypatch):
    """vLLM ignores an adapter in silence if its names lack the wrapper's prefix."""
    kind, own, text, _ = tiny.WRAPPED["gemma3"]
    monkeypatch.setitem(tiny.WRAPPED, "wide", (kind, own, text, WIDE | {"initializer_range": 0.03}))
    model, run = tiny.save(tmp_path / "model", tiny.wrapped("wide")), tmp_path / "run"
    subprocess.run(command(model, run, temperature=2, learning_rate=0.02), check=True)
    assert widest_gap(run) < 1e-4
    steps = [
        step
        for episode in perstep.read(run / "episodes" / "000003.jsonl")
        for step in episode.steps
    ]
    base = tiny.wrapped("wide")
    untrained = tiny.stock_logprobs(base, steps[0].tokens.context, steps[0].tokens.action, None, 2)
    assert list(steps[0].tokens.logprobs) != pytest.approx(untrained.tolist(), abs=1e-2)


def test_a_users_server_survives_a_restart_and_gets_its_weights_back(
    model, tmp_path, monkeypatch, caplog
):
    settings = TrainSettings(model=model, compute=Compute(**COMPUTE), **SMALL)
    engine, run = Engine.load(settings), tmp_path / "run"
    serve = vllm_command.command(engine, settings, sleeps=False)
    process = VllmProcess(serve, vllm_command.variables(engine, settings), tmp_path / "vllm.log")
    http = httpx2.Client(transport=httpx2.HTTPTransport(uds=str(process.socket)), timeout=None)

    def greedy():
        body = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 4, "logprobs": 0}
        [choice] = http.post("http://localhost/v1/completions", json=body).json()["choices"]
        return choice["logprobs"]["token_logprobs"]

    def reach(_):
        """Reach it over its socket, with no power to restart it."""
        client = SamplerClient.of_process(process)
        client._process = None
        return sampler_of(client)

    class Restarting(Coins):
        """Restarts the server within the second update, when no request is there to fail."""

        def step(self, action):
            if len(rows_in(run)) == 1 and not restarts:
                restarts.append(process.start())
            return super().step(action)

    monkeypatch.setattr("perstep.models.server.sampling.reach", reach)
    with closing(process), http:
        process.start()
        before, restarts = greedy(), []
        given = SMALL | {"lora_rank": 0, "concurrency": 1, "step_timeout": 600}
        compute = {"sampler": "http://localhost/v1"}
        perstep.train(
            env=partial(Restarting, free=True), model=model, out=run, compute=compute, **given
        )
        assert greedy() == pytest.approx(before, abs=1e-5)
    assert "has lost the weights in training" in caplog.text
    assert (len(restarts), widest_gap(run) < 1e-3) == (1, True)
