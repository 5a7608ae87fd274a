"""Whole runs on a server: faults, limits, resuming."""

import asyncio
import json
import subprocess
import sys
import threading
import zlib
from collections import Counter
from inspect import getsource

import pytest

import perstep
from perstep.core.errors import InputError
from perstep.core.outputs import claim
from perstep.models.loading import open_model
from perstep.models.usage import StopError
from perstep.rollout import journal

from servers import CUT, DROP, EMPTY, HANG, MALFORMED, FakeServer, Raw, completion, error, quick

ENV = f"{__file__}:Parrot"
PRICED = "#fake,input_price=0,output_price=1e6"

pytestmark = pytest.mark.usefixtures(quick.__name__)


class Parrot:
    """Repeat each line. The line may come from a model."""

    def __init__(self, turns: int = 2, user: str = ""):
        self.left, self.user = turns, user

    def reset(self, *, seed, options):
        self.line = f"{options['task'] or seed}/{options['sample']}"
        return self.line, {}

    async def step(self, action):
        if self.user:
            await open_model(self.user).reply([{"role": "user", "content": "?"}], max_tokens=5)
        is_right, self.left = action == self.line, self.left - 1
        self.line += "!"
        return self.line, float(is_right and not self.left), not (is_right and self.left), False, {}


def parrot(body):
    return body["messages"][-1]["content"]


def test_500_concurrent_episodes_with_errors_and_timeouts_lose_none(tmp_path):
    passing = [
        error(429, retry_after=0.01),
        error(500),
        error(503),
        CUT,
        DROP,
        MALFORMED,
        EMPTY,
        HANG,
    ]
    tries, injected, everyone = Counter(), set(), asyncio.Barrier(500)

    class Together(Parrot):
        async def reset(self, **given):
            await everyone.wait()
            return super().reset(**given)

    def flaky(body):
        tries[line := parrot(body)] += 1
        draw = zlib.crc32(f"{line} {tries[line]}".encode()) % 50
        if line.startswith("7/"):
            return error(500)  # for ever
        if draw < len(passing) and tries[line] <= 2:
            injected.add(draw)
            return passing[draw]
        return line

    with FakeServer(flaky) as server:
        model, out = f"{server.url}#concurrency=16,timeout=2,retries=20", tmp_path / "log.jsonl"
        perstep.run(env=Together, model=model, tasks=250, samples=2, concurrency=500, out=out)
    episodes = perstep.read(out)
    assert len({episode.id for episode in episodes}) == 500
    endings = Counter((e.status, e.outcome, len(e.steps)) for e in episodes)
    assert endings == {("done", 1, 2): 498, ("failed", None, 0): 2}
    assert len(injected) == len(passing)


def test_draws_differ_between_steps_and_samples_and_repeat_with_the_seed():
    def seeds(seed):
        with FakeServer(parrot) as server:
            perstep.run(env=Parrot, model=server.url, tasks=2, samples=2, seed=seed)
        return {body["seed"] for body in server.requests}

    assert len(seeds(0) | seeds(1)) == 16
    assert seeds(0) == seeds(0)


def test_spent_retries_fail_an_episode_which_resuming_plays_again(cli):
    with FakeServer(lambda body: error(500) if parrot(body) == "1/0!" else parrot(body)) as server:
        line = f"run --env {ENV} --tasks 3 --out a.jsonl --model {server.url}"
        status, out, _ = cli(f"{line}#retries=1")
        assert (status, "1 failed" in out, "--resume" in out) == (0, True, True)
        assert [episode.outcome for episode in perstep.read("a.jsonl")] == [1, None, 1]
        assert "already exists" in cli(line)[2]
        server.reply, server.requests = parrot, []
        assert "2 of 3 episodes are done" in cli(f"{line} --resume --set concurrency=2")[2]
        assert cli(f"{line} --resume")[0] == 0
    assert list(map(parrot, server.requests)) == ["1/0", "1/0!"]
    assert [(e.seed, e.outcome) for e in perstep.read("a.jsonl")] == [(0, 1), (1, 1), (2, 1)]


def test_an_overflow_truncates_and_a_cut_reply_is_counted(cli):
    script = [completion("0/0", finish_reason="length"), error(400, "?", "context_length_exceeded")]
    with FakeServer(script) as server:
        _, out, err = cli(f"run --env {ENV} --tasks 1 --model {server.url}")
    assert "1 truncated, 1 overflowed, 1 cut actions" in out
    assert "fake: 1 call, 1 failed attempt, 10 tokens in, 5 out" in err


def test_a_bare_server_works_and_its_tokens_are_unknown_rather_than_none(cli):
    with FakeServer(completion("0/0", usage=None)) as server:
        server.models = Raw(501, b"<html><p>Not implemented</p></html>")
        line = f"run --env {ENV} --tasks 1 --model {server.url}"
        assert "name a model" in cli(line)[2]
        assert "looks like http://" in cli(line.replace("http://", ""))[2]
        assert "m: 2 calls, tokens unknown for 2 calls\n" in cli(f"{line}#m")[2]
        server.reply = server.models
        assert "501: Not implemented\nCheck the URL" in cli(f"{line}#m")[2]


def test_a_killed_run_goes_on_and_needs_no_torch(tmp_path):
    out, stuck = tmp_path / "log.jsonl", threading.Event()
    no_torch = "import sys; sys.modules['torch'] = None; from perstep.cli import main; main()"
    (tmp_path / "parrot.py").write_text(getsource(Parrot))

    def until_the_fourth(body):
        return parrot(body) if parrot(body) != "3/0!" else stuck.set() or HANG

    with FakeServer(until_the_fourth) as server:
        given = {"env": f"{tmp_path}/parrot.py:Parrot", "model": server.url, "tasks": 6, "out": out}
        flags = [f"--{key}={value}" for key, value in given.items()]
        command = [sys.executable, "-c", no_torch, "run", *flags, "--set", "concurrency=1"]
        with subprocess.Popen(command) as process:
            while not stuck.wait(0.1):
                assert process.poll() is None
            try:
                with pytest.raises(InputError, match="another command"):
                    perstep.run(**given, resume=True)
            finally:
                process.kill()
        with out.open("a") as file:
            file.write('{"format":1,"id":"cut in mid-li')
        server.reply, server.requests = parrot, []
        resumed = perstep.run(**given, resume=True)
        assert sorted(map(parrot, server.requests)) == ["3/0", "3/0!", "4/0", "4/0!", "5/0", "5/0!"]
        assert resumed == perstep.read(out) == perstep.run(**given | {"out": None})
    assert not list(tmp_path.glob(".*"))


def test_a_log_cut_in_its_first_line_starts_again(tmp_path):
    (tmp_path / "a").write_text('{"format":1,"id":"cu')
    assert journal.read(tmp_path / "a") == []


def test_resuming_refuses_another_run_and_leaves_the_file(tmp_path):
    data, out = tmp_path / "tasks.jsonl", tmp_path / "log.jsonl"
    data.write_text('{"q": 1}\n')
    with FakeServer(parrot, ["a", "b"]) as server:
        given = {"env": {"name": Parrot, "data": data}, "model": f"{server.url}#a", "out": out}
        perstep.run(**given)
        before = out.read_bytes()
        for change, cause in [
            ({"temperature": 0.5}, "temperature = 1.0, not 0.5"),
            ({"model": f"{server.url}#b,retries=1"}, "model = '.*#a', not '.*#b'"),
            ({"env.turns": 3}, "env.turns = None, not 3"),
            ({}, "tasks have changed"),
        ]:
            data.write_text(json.dumps({"q": 1 if change else 2}))
            with pytest.raises(InputError, match=cause):
                perstep.run(**given | change, resume=True)
        with pytest.raises(InputError, match="line 1"):
            perstep.run(**given | {"out": data}, resume=True)
    assert (out.read_bytes(), data.read_text()) == (before, '{"q": 2}')


def test_max_cost_stops_a_run_and_keeps_what_ended(cli):
    with FakeServer(parrot) as server:  # a call costs 5, and might have cost 8
        line = f"run --env {ENV} --out a.jsonl --set max_tokens=8 --model {server.url}{PRICED}"
        status, _, err = cli(f"{line} --set concurrency=1 --max-cost 39")
        assert (status, len(server.requests), len(perstep.read("a.jsonl"))) == (2, 6, 3)
        assert "a.jsonl has 3 of 16 episodes" in err
        assert "max_cost = 39: 30.00 is spent" in err
        assert cli(f"{line} --resume --max-cost 200")[0] == 0
    assert [episode.outcome for episode in perstep.read("a.jsonl")] == [1] * 16


def test_a_simulated_users_spending_stops_the_run_and_fails_no_episode(tmp_path):
    with FakeServer(parrot) as policy, FakeServer() as user:
        env = {"name": Parrot, "user": user.url + PRICED, "turns": 1}
        free = f"{policy.url}#input_price=0,output_price=0"
        with pytest.raises(StopError, match="max_cost"):
            perstep.run(env=env, model=free, max_cost=22, out=tmp_path / "a.jsonl")
    assert [episode.status for episode in perstep.read(tmp_path / "a.jsonl")] == ["done"] * 4
    assert len(user.requests) == 4


def test_force_replaces_a_log_and_a_run_that_kept_nothing_fails(cli, tmp_path):
    (tmp_path / "a").write_text("mine")
    with FakeServer(parrot) as server:
        line = f"run --env {ENV} --tasks 2 --out a --model {server.url}"
        assert (cli(line)[0], cli(f"{line} --force --resume")[0]) == (2, 2)
        assert ((tmp_path / "a").read_text(), server.requests) == ("mine", [])
        assert (cli(f"{line} --force")[0], len(perstep.read("a"))) == (0, 2)
        with claim(tmp_path / "a", force=True):
            assert "another command" in cli(f"{line} --force")[2]
        server.reply = [completion("", finish_reason="length")]
        assert cli(f"{line} --force")[0] == 2


def test_resuming_refuses_other_weights(tmp_path, monkeypatch):
    with FakeServer(lambda body: error(400) if parrot(body) == "1/0" else parrot(body)) as server:
        given = {"env": Parrot, "model": server.url, "tasks": 2, "out": tmp_path / "a"}
        monkeypatch.setattr("perstep.api.running.fingerprints", lambda _: {"model": "old"})
        perstep.run(**given)
        monkeypatch.setattr("perstep.api.running.fingerprints", lambda _: {"model": "new"})
        with pytest.raises(InputError, match="weights of model have changed"):
            perstep.run(**given, resume=True)


def test_a_wrong_model_stops_at_once_and_leaves_no_file(tmp_path):
    with FakeServer([error(404, "no such model")]) as server, pytest.raises(StopError):
        perstep.run(env=Parrot, model=server.url, tasks=500, concurrency=4, out=tmp_path / "a")
    assert len(server.requests) <= 4
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_estimates_and_neither_asks_nor_writes(cli, tmp_path):
    with FakeServer() as server:
        limits = "--set max_steps=3 --set max_tokens=10 --samples 2 --tasks 5"
        _, out, _ = cli(f"run --env {ENV} --model {server.url}{PRICED} {limits} --dry-run --out a")
    assert (server.requests, (tmp_path / "a").exists()) == ([], False)
    assert "Would play 10 episodes with fake" in out
    shortest, longest = (
        row.split()[-3:] for row in out.splitlines() if row.strip().endswith(".00")
    )
    opening = int(shortest[0])
    assert longest == [f"{3 * opening + 10 * (10 + 20):,}", "300", "300.00"]


def test_what_needs_weights_refuses_a_server(cli):
    with FakeServer() as server:
        status, _, err = cli(f"train --env {ENV} --model {server.url}")
    assert (status, "needs the model's weights" in err) == (2, True)
