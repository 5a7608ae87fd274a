"""Every hog here is bounded, so that it would do no harm if its limit failed."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from perstep.config.resolve import resolve
from perstep.core.errors import InputError
from perstep.core.settings import RunSettings
from perstep.envs.sandbox import Sandbox, SandboxError, clipped, runs

from helpers import ROOT
from sandboxes import needs_bubblewrap, program

pytestmark = needs_bubblewrap


def bash(command, keep=False, folder=None, **limits):
    return Sandbox(**limits).run(["bash", "-c", command], keep=keep, folder=folder)


def python(code, **limits):
    return Sandbox(**limits).run(["python3", "-c", code])


def test_a_command_gets_its_input_and_files():
    command = ["bash", "-c", "cat - a/b.txt; echo é >&2; printf '\\xff' >&$NOTES_FD; exit 3"]
    run = Sandbox().run(command, stdin="in\n", files={"a/b.txt": "file"})
    assert run[:6] == (3, "in\nfile", "é\n", "\ufffd", None, None)
    assert run.shown == "in\nfile\né\nExit status 3."


def test_python_has_the_installed_packages():
    assert python("import typer; print(typer.__name__)").stdout == "typer\n"


def test_the_users_files_and_variables_are_out_of_sight(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("hunter2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_KEY", "hunter2")
    run = bash(f"cat secret {tmp_path}/secret {ROOT}/pyproject.toml; env; cat /proc/*/environ")
    assert run.stderr.count("No such file") == 3
    assert "HOME=/work" in run.stdout
    assert "hunter2" not in run.stdout


def test_a_write_outside_the_work_folder_reaches_nothing(tmp_path):
    run = bash(
        f"mkdir -p {tmp_path}; echo x > {tmp_path}/out;"
        "for d in / /dev /usr/bin /opt/python/lib/*/site-packages $(dirname $(realpath "
        "/opt/python/bin/python)) .; do test -w $d && echo $d; done"
    )
    assert run.stdout == ".\n"
    assert list(tmp_path.iterdir()) == []


def test_there_is_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        run = python(f"import socket; socket.create_connection({server.getsockname()}, 5)")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "ConnectionRefusedError" in run.stderr


def test_it_has_no_capabilities_and_cannot_gain_any():
    run = bash("grep -E '^(Cap|NoNewPrivs)' /proc/self/status; unshare --user true")
    assert [int(line.split()[1], 16) for line in run.stdout.splitlines()] == [0, 0, 0, 0, 0, 1]
    assert run.code != 0


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
@pytest.mark.parametrize("command", ["while ((SECONDS < 60)); do :; done", "sleep 60"])
def test_time_is_limited(kind, command):
    run = bash(f"echo started; {command}", kind=kind, seconds=0.3)
    assert run.shown == "started\nStopped at the time limit of 0.3 s."


def test_the_time_of_children_counts():
    spin = "python3 -Sc 'import time\nwhile time.process_time() < 0.2: pass'"
    assert "time limit" in bash(f"for i in 1 2 3 4 5 6; do {spin}; done", seconds=0.5).stopped


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_waiting_for_a_core_costs_no_time():
    """With three rivals on its core, 0.4 s of work lasts some 1.6 s."""
    pin = f"import os, time; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    spin = "while time.process_time() < {}: pass"
    rivals = [subprocess.Popen([sys.executable, "-Sc", pin + spin.format(2)]) for _ in range(3)]
    try:
        assert python(pin + spin.format(0.4), seconds=0.8).ok
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def test_memory_is_limited():
    assert "MemoryError" in python("b'x' * (300 << 20)", memory_mb=100).stderr


def test_memory_is_limited_over_all_processes():
    hog = "import os, time; os.fork(); os.fork(); x = b'x' * (50 << 20); time.sleep(9)"
    assert python(hog, memory_mb=128).stopped == "Stopped at the memory limit of 128 MB."


def test_processes_are_limited():
    run = python(
        "import os\nfor n in range(100):\n"
        "    if not os.fork(): os.execvp('sleep', ['sleep', '9'])\n    print(n, flush=True)"
    )
    assert "BlockingIOError" in run.stderr
    assert 50 < int(run.stdout.split()[-1]) < 64


def test_output_is_limited():
    run = bash("yes | head -c 20000000")
    assert run.stopped == "Stopped at the output limit of 8 MB."
    assert len(run.shown) < 2200


@pytest.mark.parametrize("folder", [".", "/tmp", "/dev/shm"])
def test_disk_is_limited(folder):
    run = bash(f"for n in 1 2 3; do head -c 1000000 /dev/zero > {folder}/$n; done", disk_mb=2)
    assert "No space left" in run.stderr


@pytest.mark.parametrize(
    "command", ["truncate -s 900K a b c", "touch {1..400}", "mkdir -p $(printf 'a/%.0s' {1..150})"]
)
def test_a_folder_too_large_to_keep_is_the_commands_fault(command):
    run = bash(command, keep=True, disk_mb=1)
    assert (run.stopped, run.folder) == ("Stopped at the disk limit of 1 MB.", None)


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
def test_a_folder_is_kept_as_it_was(kind):
    make = "mkdir d; echo x > d/f; ln d/f h; ln -s /nowhere s; mkfifo p; touch -d @5 h; chmod 0 h d"
    folder = bash(make, keep=True, kind=kind).folder
    run = bash("stat -c '%a %h %Y' h; stat -c %a d; readlink s; ls", folder=folder, kind=kind)
    assert run.stdout.split() == "0 2 5 0 /nowhere d h p s".split()


def test_nothing_outlives_a_run():
    mark = f"30.{os.getpid()}"
    assert bash(f"setsid sleep {mark} & sleep 0.05").ok
    left = subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout
    assert f"sleep {mark}" not in left


def test_the_supervisor_cannot_be_stopped_or_spoken_for():
    run = bash("kill -INT 1; kill -KILL 1; echo '{}' > /proc/1/fd/1")
    assert "Permission denied" in run.stderr


def test_as_many_run_at_a_time_as_there_are_cores(monkeypatch):
    running, counts, real = [], [], runs._supervised

    def counted(*arguments):
        running.append(None)
        counts.append(len(running))
        try:
            return real(*arguments)
        finally:
            running.pop()

    monkeypatch.setattr(runs, "_supervised", counted)
    with ThreadPoolExecutor(64) as pool:
        done = list(pool.map(lambda n: bash(f"echo {n}", seconds=0.5).stdout, range(16)))
    assert done == [f"{n}\n" for n in range(16)]
    assert max(counts) <= runs.cores()


def test_with_no_sandbox_it_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt install bubblewrap.*env\.sandbox=none"):
        Sandbox().check()


def test_opting_out_warns(caplog):
    Sandbox("none").check()
    assert "there is no sandbox" in caplog.text


def test_a_sandbox_that_cannot_start_names_the_cause(tmp_path, monkeypatch):
    program(tmp_path, "bwrap", "echo 'bwrap: no user namespaces' >&2; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="bwrap: no user namespaces"):
        Sandbox().check()


def test_limits_that_leave_no_room_for_python_are_refused():
    with pytest.raises(InputError, match="cannot start within"):
        Sandbox(memory_mb=5).check()


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_the_command_line_of_a_container(engine, tmp_path, monkeypatch):
    """A script stands in for the engine, and starts the supervisor where it is."""
    body = f'echo "$@" > {tmp_path}/line; while [ "$1" != my/image:1 ]; do shift; done; shift'
    program(tmp_path, engine, f'{body}; exec {sys.executable} "$@"')
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bash("echo hello", kind=f"{engine}:my/image:1").stdout == "hello\n"
    flags = (tmp_path / "line").read_text().partition("my/image:1")[0].split()
    needed = "--network=none --cap-drop=ALL --read-only --user=65534:65534 --pids-limit=64 --rm"
    assert set(needed.split()) <= set(flags)
    assert not [flag for flag in flags if flag.startswith(("-v", "--volume", "--mount", "--env"))]


def test_a_container_that_hangs_is_removed(tmp_path, monkeypatch):
    body = f'[ $1 = run ] && exec /bin/sleep 60; echo "$@" > {tmp_path}/line'
    program(tmp_path, "docker", body)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(runs, "_SLACK", -1.5)
    with pytest.raises(SandboxError, match="no answer"):
        bash("true", seconds=0.1)
    assert Path(tmp_path / "line").read_text().startswith("rm --force perstep-")


def test_clipping_says_how_much_is_left_out():
    assert clipped("abcdef", 6) == "abcdef"
    assert clipped("abcdefg", 4) == "ab\n[3 characters left out]\nfg"


@pytest.mark.parametrize("kind", ["dokcer", "docker:--privileged", "none:x"])
def test_an_unknown_kind_is_refused(kind):
    with pytest.raises(InputError, match="give auto, bubblewrap"):
        resolve(RunSettings, {"env": "shell", "env.sandbox": kind})
