"""What recording costs as an episode grows, and what a full disk does to it."""

import json
import sqlite3
import subprocess
import sys

import httpx
import pytest
from streams import stream

import perstep
from perstep.core.errors import InputError
from perstep.core.steps import contexts
from perstep.formats import native
from perstep.serve import completions, journal, rows
from perstep.serve.ask import Ask
from perstep.serve.journal import Journal
from perstep.serve.recorder import Recorder

from servers import FakeServer


def with_clock(history, number):
    return [{"role": "system", "content": f"Time: {number}"}, *history]


def in_a_window(history, number):
    return history[-3:]


def record(log, steps, shown, name="e"):
    """Record a conversation, and return what each request had."""
    book, history, sent = Journal(log), [], []
    recorder = Recorder(book)
    for number in range(steps):
        history.append({"role": "user", "content": f"{number} {'x' * 500}"})
        sent.append(shown(list(history), number))
        ask = Ask(completions, {}, name, None, json.loads(json.dumps(sent[-1])), [])
        history.append({"role": "assistant", "content": f"reply {number}"})
        recorder.add(ask, [perstep.Step(action=history[-1])], f"c{number}")
    assert book.close() == 1
    return sent


@pytest.mark.parametrize("shown", [with_clock, in_a_window])
def test_ten_times_the_steps_take_ten_times_the_disk_and_the_reading(tmp_path, monkeypatch, shown):
    def counting(function, size):
        def counted(*arguments):
            work.append(size(result := function(*arguments)))
            return result

        return counted

    monkeypatch.setattr(rows, "row_of", counting(rows.row_of, len))
    monkeypatch.setattr(rows, "joined", counting(rows.joined, lambda e: 1000 * len(e.steps)))
    costs = []
    for steps in (20, 200):
        log, work = tmp_path / f"{steps}.jsonl", []
        sent = record(log, steps, shown)
        assert list(contexts(perstep.read(log)[0])) == sent
        costs.append((log.stat().st_size, sum(work)))
    assert all(large < 13 * small for small, large in zip(*costs, strict=True))


def test_an_episode_that_is_read_back_for_each_request_is_the_same(tmp_path, monkeypatch):
    record(held := tmp_path / "held.jsonl", 20, with_clock)
    monkeypatch.setattr(journal, "RECENT_BYTES", 0)
    record(read := tmp_path / "read.jsonl", 20, with_clock)
    assert read.read_text() == held.read_text()


@pytest.mark.parametrize(
    ("changed", "cause"), [({"1": {"role": "user"}}, "but has 1"), ({"0": 3}, "a message")]
)
def test_a_broken_difference_is_refused(changed, cause):
    steps = [{"context": []}, {"context": {"keep": 1, "but": changed, "then": []}}]
    with pytest.raises(InputError, match=cause):
        native.decode({"steps": steps}, "here")


def test_a_journal_that_holds_whole_lines_goes_on(tmp_path):
    log, episode = tmp_path / "log.jsonl", perstep.Episode(id="e", steps=[{"action": "a"}] * 3)
    with (db := sqlite3.connect(f"{log}.journal")):
        db.execute("CREATE TABLE episodes (id TEXT PRIMARY KEY, touched REAL, line TEXT)")
        db.execute("INSERT INTO episodes VALUES ('e', 0, ?)", [native.encode(episode)])
    db.close()
    record(log, 1, with_clock)
    assert [step.text for step in perstep.read(log)[0].steps] == ["a", "a", "a", "reply 0"]


def test_a_log_that_cannot_grow_keeps_whole_lines_and_the_journal_the_rest(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    book = Journal(log := tmp_path / "log.jsonl")
    for name in "ab":
        book.save(perstep.Episode(id=name, steps=[{"action": name}]), [])
    book.write("a")
    with monkeypatch.context() as patch:
        patch.setattr(journal.os, "fsync", full)
        with pytest.raises(InputError, match="No space left"):
            book.close()
    assert [episode.id for episode in perstep.read(log)] == ["a"]
    assert Journal(log).close() == 2
    assert [episode.id for episode in perstep.read(log)] == ["a", "b"]


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_disk_stops_the_relaying_and_the_command(tmp_path, streams):
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000));"
        "from perstep.cli import main; main()"
    )
    log, answered = tmp_path / "log.jsonl", 0
    body = {"messages": [{"role": "user", "content": "x" * 5000}], "stream": streams}
    with FakeServer(stream("ok") if streams else "ok") as upstream:
        command = ["serve", "--model", upstream.url, "--port", "0", "--out", log]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with (
            subprocess.Popen([sys.executable, "-B", "-c", code, *command], **pipes) as server,
            httpx.Client(trust_env=False, timeout=60) as client,
        ):
            try:
                url = server.stdout.readline().split()[2]
                for _ in range(40):
                    try:
                        answer = client.post(f"{url}/chat/completions", json=body)
                    except httpx.TransportError:
                        break
                    answered += "cannot record" not in answer.text
                said = server.communicate(timeout=60)[1]
            finally:
                server.kill()
    assert (server.returncode, "cannot write" in said) == (2, True)
    assert 0 < answered == len(upstream.requests) - 1
    assert Journal(log).close() == len(perstep.read(log)) == answered
