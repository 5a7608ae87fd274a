"""Starting, restarting and stopping a server, with a stand-in that only says it is healthy."""

import os
import signal
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from perstep.core.errors import InputError
from perstep.models.server import vllm_process
from perstep.models.server.vllm_args import require_allowed
from perstep.models.server.vllm_process import RESTARTS, VllmProcess
from perstep.models.usage import StopError

from processes import eventually, members, server_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# As vLLM does, it has a child. Neither ends on SIGTERM.
SERVER = """
import http.server, os, signal, socketserver, subprocess, sys

class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()

signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"])
print(*(f"{name}={value}" for name, value in os.environ.items()), flush=True)
socketserver.UnixStreamServer(sys.argv[-1], Healthy).serve_forever()
"""
PARENT = """
import pathlib, sys
from perstep.models.server.vllm_process import VllmProcess

process = VllmProcess([sys.executable, "-c", sys.argv[1]], {}, pathlib.Path(sys.argv[2]))
process.start()
print(process.socket, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_process, "STOP_SECONDS", 0.01)
    monkeypatch.setattr(vllm_process, "POLL_SECONDS", 0.01)

    def process(code=SERVER, **variables):
        return closing(VllmProcess([sys.executable, "-c", code], variables, tmp_path / "vllm.log"))

    return process


def kill():
    pid, group = server_of(os.getpid())
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: pid not in members(group))
    return group


def test_it_is_private_and_its_whole_group_is_stopped(make):
    with make(VLLM_HOST_IP="127.0.0.2", VLLM_API_KEY="another") as process:
        process.start()
        _, group = server_of(os.getpid())
        assert (len(members(group)), group != os.getpgrp()) == (3, True)
        assert stat.S_IMODE(process.socket.parent.stat().st_mode) == 0o700
    given = set(process.log.read_text().split())
    assert given >= {"VLLM_HOST_IP=127.0.0.1", "VLLM_NO_USAGE_STATS=1", "VLLM_API_KEY="}
    assert eventually(lambda: not members(group), 30)
    assert not process.socket.parent.exists()


def test_it_ends_when_its_parent_is_killed(tmp_path):
    command = [sys.executable, "-c", PARENT, SERVER, tmp_path / "vllm.log"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        socket = Path(parent.stdout.readline().decode().strip())
        _, group = server_of(parent.pid)
        parent.kill()
    assert eventually(lambda: not members(group), 30)
    assert not socket.parent.exists()


def test_only_restarts_in_a_row_are_limited(make):
    with make() as process:
        process.start()
        first = server_of(os.getpid())
        process.revive()
        assert server_of(os.getpid()) == first
        for restart in range(2 * RESTARTS):
            if restart == RESTARTS:
                process.note_success()
            group = kill()
            process.revive()
            assert eventually(lambda group=group: not members(group), 30)
        kill()
        with pytest.raises(StopError, match=f"after {RESTARTS} restarts in a row"):
            process.revive()


def test_once_closed_it_is_not_restarted(make):
    with make() as process:
        process.start()
    process.revive()
    assert server_of(os.getpid()) is None


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("print('WARNING OSError: no'); print('ValueError: full.'); 1 / 0", "^ValueError: full$"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "unrecognized arguments"),
        ("raise SystemExit(7)", "exited with status 7"),
    ],
)
def test_a_failure_to_start_names_its_first_cause(make, code, cause):
    with make(code, PYTHONUNBUFFERED="1") as process, pytest.raises(InputError, match=cause):
        process.start()


def test_a_server_that_never_answers_is_given_up(make, monkeypatch):
    monkeypatch.setattr(vllm_process, "START_SECONDS", 0)
    with make("import signal; signal.pause()") as process:
        with pytest.raises(InputError, match="did not answer"):
            process.start()
        assert server_of(os.getpid())
    assert server_of(os.getpid()) is None


@pytest.mark.parametrize(
    "word",
    "--host --ho --port=1 --uds --config --grpc_port --data-parallel-size -dp -n "
    "--kv-events-config.endpoint=x --master_addr --otlp-traces-endpoint --".split(),
)
def test_no_flag_can_open_it_to_others(word):
    with pytest.raises(InputError, match=r"compute\.vllm_args"):
        require_allowed(["--enforce-eager", word])
    require_allowed("--model-impl vllm --config-format=hf -O3 --max-model-len -1".split())
