"""Training that samples from servers, and ahead of the learner."""

import json
from functools import partial

import pytest

import perstep
from perstep.core.errors import InputError

import tiny
from games import Coins
from samplers import Sampler
from servers import FakeServer, quick  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick")

SMALL = {"updates": 3, "tasks": 2, "eval_episodes": 2, "learning_rate": 0.01, "max_tokens": 3}
FREE = partial(Coins, free=True)


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("perstep.trainer.report.plot", lambda *_: None)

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


def test_sampling_runs_ahead_by_at_most_the_staleness_and_is_corrected(train, model_folder):
    with Sampler(model_folder, "vllm") as server:
        compute = {"sampler": server.url, "staleness": 1}
        rows, batches = train(env=FREE, compute=compute, updates=7, learning_rate=0.05)
    versions = [{step.tokens.version for step in steps} for steps in batches]
    assert versions == [{0}, {0}, {1}, {2}, {3}, {4}, {5}]
    assert [row.get("staleness", 0) for row in rows] == [0] + [1] * 6
    assert rows[0]["clip_fraction"] == 0 < rows[1]["clip_fraction"]
    assert server.most <= 3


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
        ("run --set compute.learners=1", "`run` has only rollout_workers"),
        ("run --search beam --set compute.rollout_workers=1", "played in one process"),
        ("optimize --out o --set compute.rollout_workers=1", "compute"),
    ],
)
def test_what_cannot_be_spread_is_refused_before_anything_starts(cli, line, cause):
    status, _, error = cli(f"{line} --env games:ForkedCoins --model ./none")
    assert (status, cause in error) == (2, True), error
