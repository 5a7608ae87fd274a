"""Training that samples from servers, and ahead of the learner."""

import json
import signal
import threading
from functools import partial

import pytest
import torch

import perstep
from perstep.core.errors import InputError

import tiny
from games import Coins
from processes import usual_signals
from samplers import DOWN, Sampler
from servers import FakeServer, quick  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick")

SMALL = {"updates": 3, "tasks": 2, "eval_episodes": 2, "learning_rate": 0.01, "max_tokens": 3}
FREE = partial(Coins, free=True)


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("perstep.models.server.sampler_client.POLL_SECONDS", 0.001)

    def run(name="run", env=Coins, **given):
        perstep.train(env=env, model=model_folder, out=tmp_path / name, **SMALL | given)
        rows = list(map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines()))
        batches = map(perstep.read, sorted((tmp_path / name).glob("episodes/*")))
        return rows, [[step for episode in batch for step in episode.steps] for batch in batches]

    return run


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("lora_rank", [4, 0])
def test_each_version_is_sampled_from_its_own_weights(train, model_folder, owner, lora_rank):
    """Pitfall 8. Every update meets the same few prompts, so a stale cache would show."""
    with Sampler(model_folder, owner) as server:
        given = {"lora_rank": lora_rank, "temperature": 0.7}
        rows, batches = train(env=FREE, compute={"sampler": server.url}, **given)
    assert [{step.tokens.version for step in steps} for steps in batches] == [{0}, {1}, {2}]
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert min(row["grad_norm"] for row in rows) > 0
    assert len(set(server.loaded)) == len(server.loaded) == 4 * bool(lora_rank)
    assert (list(server.models), server.most <= 2) == (["base"], True)


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_among_choices_two_servers_give_the_run_that_the_engine_gives(train, model_folder, owner):
    with Sampler(model_folder, owner) as one, Sampler(model_folder, owner) as other:
        rows, batches = train(compute={"sampler": [one.url, other.url]}, temperature=0.7)
    expected, played = train("alone", temperature=0.7)
    assert [[s.text for s in own] for own in batches] == [[s.text for s in own] for own in played]
    assert [r["grad_norm"] for r in rows] == pytest.approx([r["grad_norm"] for r in expected], 1e-3)
    assert one.cache
    assert other.cache


def test_a_temperature_of_0_takes_the_likeliest_choice(train, model_folder, tmp_path):
    given = {"updates": 1, "eval_temperature": 0}
    with Sampler(model_folder, "vllm") as server:
        train(compute={"sampler": server.url}, **given)
    train("alone", **given)
    served, alone = (
        [step for e in perstep.read(tmp_path / name / "held-out/000000.jsonl") for step in e.steps]
        for name in ("run", "alone")
    )
    assert [step.text for step in served] == [step.text for step in alone]
    assert {logprob for step in served for logprob in step.tokens.logprobs} == {0}


def test_sampling_runs_ahead_by_at_most_the_staleness_and_is_corrected(train, model_folder):
    with Sampler(model_folder, "vllm") as server:
        compute = {"sampler": server.url, "staleness": 1}
        rows, batches = train(env=FREE, compute=compute, updates=7, learning_rate=0.05)
    versions = [{step.tokens.version for step in steps} for steps in batches]
    assert versions == [{0}, {0}, {1}, {2}, {3}, {4}, {5}]
    assert [row.get("staleness", 0) for row in rows] == [0] + [1] * 6
    assert rows[0]["clip_fraction"] == 0 < rows[1]["clip_fraction"]
    assert server.most <= 3


def at_sample(server, number, action):
    """Have `action` answer from the server's so manyeth sample on, until it returns None."""
    state = {"samples": 0, "is_over": False}

    def before(route, _):
        state["samples"] += route in ("/v1/completions", "/generate")
        if state["samples"] < number or state["is_over"]:
            return None
        answer = action()
        state["is_over"] = answer is None
        return answer

    server.before = before


def has_its_own_weights(server):
    now, own = server.models["base"].state_dict(), tiny.model().state_dict()
    return all(torch.equal(now[name], own[name]) for name in own) and server.label == "default"


def texts(batches):
    return [[step.text for step in steps] for steps in batches]


@pytest.fixture(scope="module")
def unbroken():
    """What a run writes where nothing goes wrong, by LoRA rank. It is the same on any server."""
    return {}


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize("dropped", [0, 40], ids=["unseen", "after an outage"])
def test_a_restart_of_the_server_changes_nothing(
    train, model_folder, caplog, unbroken, owner, lora_rank, dropped
):
    with Sampler(model_folder, owner) as server:
        given = {"env": FREE, "compute": {"sampler": server.url}, "lora_rank": lora_rank}
        if lora_rank not in unbroken:
            unbroken[lora_rank] = texts(train("unbroken", **given)[1])
        outage = iter([DOWN] * dropped)
        at_sample(server, 60, lambda: next(outage, None) or server.restart())
        rows, batches = train(**given)
    assert texts(batches) == unbroken[lora_rank]
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert "has lost the weights in training" in caplog.text
    assert (list(server.models), has_its_own_weights(server)) == (["base"], True)


def test_a_restart_in_the_midst_of_a_reload_is_noticed(train, model_folder):
    with Sampler(model_folder, "vllm") as server:
        resets = iter([None, None, DOWN])

        def before(route, _):
            if route == "/reset_prefix_cache" and next(resets, None):
                server.restart()
                return DOWN
            return None

        server.before = before
        rows, _ = train(env=FREE, compute={"sampler": server.url}, lora_rank=0)
    assert max(row["logprob_gap"] for row in rows) < 1e-4


def test_a_server_that_stays_away_stops_the_run(train, model_folder, monkeypatch, caplog):
    monkeypatch.setattr("perstep.models.server.sampler_client.LONGEST_WAIT", 0)
    with Sampler(model_folder, "vllm") as server:
        at_sample(server, 40, lambda: DOWN)
        with pytest.raises(InputError, match="continue with --resume"):
            train(env=FREE, compute={"sampler": server.url}, lora_rank=0)
    assert "may still hold trained weights" in caplog.text


def test_only_failures_in_a_row_stop_the_run(train, model_folder, monkeypatch):
    monkeypatch.setattr("perstep.models.server.client.DEAD_AFTER", 2)
    with Sampler(model_folder, "vllm") as server:
        answers = iter(([None] * 9 + [(500, "")]) * 5)
        server.before = lambda route, _: next(answers, None) if "completions" in route else None
        given = {"env": FREE, "compute": {"sampler": f"{server.url}#retries=0"}, "concurrency": 1}
        rows, _ = train(**given)
        assert (len(rows), list(answers)) == (3, [])
        answers = iter([None] * 9 + [(500, "")] * 2)
        with pytest.raises(InputError, match="2 calls in a row"):
            train("stopped", **given)


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_stopped_run_gives_the_server_its_weights_back(train, model_folder, number, ending):
    main = threading.main_thread().ident
    with Sampler(model_folder, "vllm") as server, usual_signals():
        at_sample(server, 60, lambda: signal.pthread_kill(main, number))
        with pytest.raises(ending):
            train(env=FREE, compute={"sampler": server.url}, lora_rank=0)
        assert has_its_own_weights(server)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_what_a_killed_run_left_on_the_server_is_removed(train, model_folder, tmp_path, owner):
    left = tiny.save(tmp_path / "left", tiny.model(initializer_range=0.5))
    with Sampler(model_folder, owner) as server:
        server._update({"model_path": left, "flush_cache": True, "weight_version": "perstep-7"})
        rows, _ = train(env=FREE, compute={"sampler": server.url}, updates=1)
    assert (rows[0]["logprob_gap"] < 1e-4, has_its_own_weights(server)) == (True, True)


def test_a_server_that_cannot_tell_of_a_restart_is_named(train, model_folder, caplog):
    with Sampler(model_folder, "vllm") as server:
        server.has_labels = False
        rows, _ = train(env=FREE, compute={"sampler": server.url}, lora_rank=0)
    assert "a restart would go unnoticed" in caplog.text
    assert (max(row["logprob_gap"] for row in rows) < 1e-4, has_its_own_weights(server)) == (1, 1)


def test_episodes_keep_to_the_context_that_the_server_has(train, model_folder):
    with Sampler(model_folder, "vllm") as server:
        server.max_context = 30
        _, [steps] = train(env=FREE, compute={"sampler": server.url}, updates=1)
    assert 0 < max(len(step.tokens.context) + len(step.tokens.action) for step in steps) <= 30


def test_a_sampler_with_another_model_is_noticed(train, tmp_path, caplog):
    other = tiny.save(tmp_path / "other", tiny.model(initializer_range=0.5))
    with Sampler(other, "vllm") as server:
        train(env=FREE, compute={"sampler": server.url}, updates=1)
    assert "Check that it has the same model" in caplog.text


def test_a_server_that_cannot_sample_for_training_is_named(train, model_folder):
    with FakeServer() as server, pytest.raises(InputError, match="must be vLLM or SGLang"):
        train(compute={"sampler": server.url})
    with (
        Sampler(model_folder, "vllm", takes_adapters=False) as server,
        pytest.raises(InputError, match="did not take the new weights"),
    ):
        train(compute={"sampler": server.url})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --set compute.lerners=2", "Did you mean 'compute.learners'?"),
        ("train --set learners=2", "Did you mean 'compute.learners'?"),
        ("train --set compute.learners=-1", "setting compute.learners"),
        ("train --set compute.shard=true", "so it needs some"),
        ("train --set compute.staleness=1", "needs rollout_workers or a sampler"),
        ("train --set compute.address=auto", "no use without workers"),
        ("train --set compute.shard=true --set compute.learners=2", "cannot sample"),
        ("train --set compute.shard=true --set compute.learners=2 --set quantize=nf4", "quantised"),
        ("train --set compute.learners=2 --set compute.gpus=0.5", "a GPU for each learner"),
        ("train --set compute.learners=2 --set device=cuda:0", "a GPU for each learner"),
        ("train --set compute.rollout_workers=1 --set max_cost=1", "kept in one process"),
        (
            "train --method vineppo --set compute.rollout_workers=1 --set compute.staleness=1",
            "plain",
        ),
        ("train --set compute.vllm=ture", "ture has no bin/vllm"),
        ("train --set compute.vllm=true --set compute.sampler=http://127.0.0.1:1", "one of them"),
        ("train --set compute.vllm=true --set compute.learners=1", "serves one process"),
        ("train --set compute.vllm=true --set quantize=nf4", "the quantised ones"),
        ("train --set compute.vllm=true --set compute.staleness=1 --set lora_rank=0", "needs LoRA"),
        ("train --set 'compute.vllm_args=--host 127.0.0.2'", "cannot hold --host"),
        ("train --set compute.vllm_memory=2", "setting compute.vllm_memory"),
        ("run --set compute.vllm=true", "`run` has only rollout_workers"),
        ("run --set compute.learners=1", "`run` has only rollout_workers"),
        ("run --search beam --set compute.rollout_workers=1", "played in one process"),
        ("optimize --out o --set compute.rollout_workers=1", "compute"),
    ],
)
def test_what_cannot_be_spread_is_refused_before_anything_starts(cli, line, cause):
    status, _, error = cli(f"{line} --env games:ForkedCoins --model ./none")
    assert (status, cause in error) == (2, True), error
