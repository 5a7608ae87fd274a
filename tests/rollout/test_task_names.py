"""Rows are named by content, and what was stored under row numbers goes on."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import storing

import perstep
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.settings import RunSettings
from perstep.rollout.data import read_rows
from perstep.rollout.tasks import Row, split, unseen

from servers import FakeServer


class Quiz:
    def reset(self, *, seed, options):
        return f"go {options['task']['q']}", {}

    def step(self, action):
        return "", float(len(action) % 2), True, False, {}


ENV = {"name": f"{__file__}:Quiz", "data": "tasks.jsonl"}


def save(numbers, name="tasks.jsonl"):
    Path(name).write_text("".join(f"{json.dumps({'q': n})}\n" for n in numbers))
    return read_rows(name)


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save(range(1, 11))


@contextmanager
def naming_by_row():
    def by_row(*source):
        return [Row(f"row-{n}", row.data) for n, row in enumerate(read_rows(*source), 1)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("perstep.config.resolve.read_rows", by_row)
        yield


def test_a_row_keeps_its_name_and_its_side_wherever_it_stands(rows):
    assert save(range(11), "more.jsonl")[1:] == rows
    assert split(save(range(10, 0, -1), "turned.jsonl"), [], 9)[1][::-1] == split(rows, [], 9)[1]


def test_a_log_with_row_numbers_replays_and_is_not_held_out(rows):
    data = resolve(RunSettings, gather(None, {"env": ENV})).task_data()
    assert data["row-3"] == data[rows[2].name] == {"q": 3}
    learned = {f"row-{n}" for n in range(1, 9)} | {rows[8].name}
    assert [task.data for task in unseen(learned, rows, 0, 2)] == [{"q": 10}] * 2


def test_a_log_with_row_numbers_resumes_under_them():
    with FakeServer() as server:
        given = {"env": ENV, "model": server.url, "out": "a.jsonl"}
        with naming_by_row():
            whole = perstep.run(**given)
        perstep.write(whole[:4], "part.jsonl")
        again = perstep.run(**given | {"out": "part.jsonl"}, resume=True)
        assert [(e.id, e.task) for e in again] == [(e.id, e.task) for e in whole]
        save(range(2, 12))
        with pytest.raises(perstep.InputError, match="tasks have changed"):
            perstep.run(**given, resume=True)


def test_an_optimisation_with_row_numbers_resumes():
    with FakeServer() as server:
        sizes = {"budget": 30, "tasks": 2, "validation_tasks": 2, "test_tasks": 2}
        with naming_by_row():
            first = perstep.optimize(env=ENV, model=server.url, out="o", **sizes)
        played = sorted(Path("o/episodes").iterdir())
        assert perstep.optimize(out="o", resume=True).before == first.before
        assert sorted(Path("o/episodes").iterdir()) == played


def test_a_run_with_row_numbers_resumes():
    small = storing.SMALL | {"model": storing.STORED / "format-1" / "model", "updates": 1}
    with naming_by_row():
        perstep.train(**small, env=ENV, max_tokens=4, out="run")
    assert perstep.train(out="run", resume=True, updates=2).updates == 2
    first, last = (perstep.read(f"run/held-out/00000{n}.jsonl") for n in (0, 2))
    assert [e.task for e in first] == [e.task for e in last]
