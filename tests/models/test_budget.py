"""`max_cost` over whole runs: what it buys, and that it holds across their starts."""

import asyncio
import json

import pytest

import perstep
from perstep.core import media
from perstep.models.ledger import LEDGER
from perstep.models.usage import Prices, StopError, Usage, metered, spend

from servers import FakeServer, act, completion, quick

pytestmark = pytest.mark.usefixtures(quick.__name__)


class Walk:
    def __init__(self, steps: int = 10, uneven: bool = False):
        self.steps, self.uneven = steps, uneven

    def reset(self, *, seed, options):
        self.left = 1 + seed % self.steps if self.uneven else self.steps
        return f"task {seed}", {}

    def step(self, action):
        self.left -= 1
        return "go on", float(not self.left), not self.left, False, {}


def reply(body):
    """A reply of 60 tokens, if the limit allows."""
    written = min(60, body["max_tokens"])
    return completion("DONE", (300, written), "stop" if written == 60 else "length")


def stopped(server, out, price=1, **given):
    model = f"{server.url}#fake,input_price=1,output_price={price}"
    with pytest.raises(StopError, match="max_cost"):
        perstep.run(**{"env": Walk, "model": model, "tasks": 100, "out": out} | given)
    return perstep.read(out) if out.exists() else []


def test_a_budget_finishes_what_it_starts_and_is_not_given_again(tmp_path):
    out = tmp_path / "a.jsonl"
    with FakeServer(reply) as server:  # an episode costs 0.0036
        assert [e.status for e in stopped(server, out, max_cost=0.1)] == ["done"] * 27
        assert len(stopped(server, out, max_cost=0.1, resume=True)) == 27
        assert len(stopped(server, out, resume=True)) == 27
        assert len(server.requests) == 270
        assert len(stopped(server, out, max_cost=0.11, resume=True)) == 30
        (tmp_path / f".a.jsonl{LEDGER}").unlink()
        assert len(stopped(server, out, max_cost=0.11, resume=True)) == 30
        assert len(server.requests) * 0.00036 <= 0.11
        assert len(stopped(server, out, max_cost=0.01, force=True)) == 2


def test_uneven_episodes_lose_at_most_the_last(tmp_path):
    with FakeServer(reply) as server:
        kept = stopped(server, tmp_path / "a", env={"name": Walk, "uneven": True}, max_cost=0.05)
    paid, used = len(server.requests), sum(len(episode.steps) for episode in kept)
    assert paid - 10 < used <= paid <= 0.05 / 0.00036
    assert used > 120


def test_a_budget_below_one_reply_of_the_default_limit_buys_episodes(tmp_path):
    with FakeServer(reply) as server:  # a call costs 0.0009, and 8,192 tokens would cost 0.08
        kept = stopped(server, tmp_path / "a", price=10, max_cost=0.02)
    assert [(e.status, e.outcome) for e in kept] == [("done", 1)] * 2


def test_a_reply_that_the_budget_cut_is_not_scored(tmp_path):
    with FakeServer(reply) as server:
        env = {"name": Walk, "steps": 1}
        assert stopped(server, tmp_path / "a", env=env, price=1000, max_cost=0.05) == []
    assert [body["max_tokens"] for body in server.requests] == [49]


def test_an_image_given_by_its_url_is_budgeted():
    shown = [{"role": "user", "content": [media.part_of("https://pictures.example/a.png")]}]
    with FakeServer() as server, metered(0.01), pytest.raises(StopError, match="max_cost"):
        act(f"{server.url}#input_price=1,output_price=1", shown)


def test_a_log_of_rows_resumes_with_other_prices(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"q": 1}\n{"q": 2}\n')
    env, out = {"name": Walk, "data": tmp_path / "rows.jsonl"}, tmp_path / "a"
    with FakeServer(reply) as server:
        assert len(stopped(server, out, env=env, tasks=2, max_cost=0.006)) == 1
        assert len(stopped(server, out, price=2, env=env, tasks=2, resume=True)) == 1


def test_a_finished_run_leaves_no_ledger(tmp_path):
    with FakeServer(reply) as server:
        model = f"{server.url}#input_price=1,output_price=1"
        perstep.run(env=Walk, model=model, tasks=2, max_cost=1, out=tmp_path / "a")
    assert not list(tmp_path.glob(".*"))


def test_a_killed_run_has_paid_for_its_calls_in_flight(tmp_path):
    async def call():
        async with spend("m", Prices(0, 1e6), Usage(1, 7)) as paid:
            assert json.loads((tmp_path / "l").read_text())["spent"] == 7
            paid.usage, paid.answered = Usage(1, 2), True

    with metered(10, ledger=tmp_path / "l"):
        asyncio.run(call())
    with metered(ledger=tmp_path / "l", resume=True) as meter:
        assert (meter.spent, meter.max_cost) == (2, 10)


def test_optimize_keeps_its_budget_across_resumes(tmp_path):
    with FakeServer(reply) as server:
        model, out = f"{server.url}#input_price=1,output_price=1", tmp_path / "run"
        given = {"env": {"name": Walk, "steps": 1}, "model": model, "max_cost": 0.005}
        for resume in (False, True, True):
            with pytest.raises(StopError, match="max_cost"):
                perstep.optimize(**given, out=out, resume=resume)
    assert 10 < len(server.requests) <= 0.005 / 0.00036


def test_train_keeps_its_budget_across_resumes(tmp_path, monkeypatch):
    async def call():
        async with spend("judge", Prices(0, 1e6), Usage(1, 2)) as paid:
            paid.usage, paid.answered = Usage(1, 2), True

    monkeypatch.setattr("perstep.api.trainer_setup.train", lambda *_: asyncio.run(call()))
    perstep.train(env=Walk, max_cost=3, out=tmp_path / "run")
    with pytest.raises(StopError, match=r"2\.00 of it before resuming"):
        perstep.train(env=Walk, max_cost=3, out=tmp_path / "run", resume=True)
