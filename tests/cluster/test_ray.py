"""Whole runs on real Ray nodes, which equal those of one process, and outlast a lost node."""

import json
import os
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import perstep
from perstep.core.errors import InputError
from perstep.core.settings import Compute

from games import Coins, Echo, ForkedCoins, Stalling
from samplers import Sampler
from servers import FakeServer

pytestmark = pytest.mark.isolated

SMALL = {"updates": 3, "tasks": 4, "eval_episodes": 4, "learning_rate": 1e-3, "lora_rank": 4}


@contextmanager
def two_nodes(gpus=0):
    import ray
    from ray.cluster_utils import Cluster

    from perstep.cluster.connection import private

    with ExitStack() as lasting:
        with private(lasting) as options:
            node = {"num_cpus": 3, "object_store_memory": 2**27, "include_dashboard": False}
            cluster = Cluster(initialize_head=True, head_node_args=node | {"num_gpus": gpus})
            lasting.callback(cluster.shutdown)
            lasting.callback(ray.shutdown)
            cluster.other = cluster.add_node(**node)
            ray.init(cluster.address, **options)
        yield cluster


@pytest.fixture
def cluster():
    with two_nodes() as started:
        yield started


@pytest.fixture
def train(model_folder, tmp_path):
    def run(name, **given):
        perstep.train(model=model_folder, out=tmp_path / name, **SMALL | given)
        return tmp_path / name

    return run


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def course(run, folders="*"):
    episodes = [e for path in sorted(run.glob(f"{folders}/0*.jsonl")) for e in perstep.read(path)]
    return [(e.id, e.score, [(s.text, s.feedback) for s in e.steps]) for e in episodes]


def assert_same(run, other):
    assert course(run) == course(other)
    for key in ("grad_norm", "episodes", "steps", "lefts_mean", "lefts_verdicts"):
        wanted = [row.get(key, 0) for row in rows(other)]
        assert [row.get(key, 0) for row in rows(run)] == pytest.approx(wanted, rel=1e-3)
    ours, theirs = (load_file(r / "adapter" / "adapter_model.safetensors") for r in (run, other))
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-4) for name in theirs)
    assert max(theirs[name].abs().max() for name in theirs if "lora_B" in name) > 2e-3


@contextmanager
def losing(cluster, folder):
    """Remove the second node once an episode stalls."""

    def watch():
        while not (folder / "stalled").exists() and not over.is_set():
            time.sleep(0.05)
        time.sleep(3)  # for the episodes that are not stalled to end
        cluster.remove_node(cluster.other, allow_graceful=False)
        (folder / "armed").unlink()

    over, watcher = threading.Event(), threading.Thread(target=watch)
    (folder / "armed").write_text(cluster.other.node_id)
    (folder / "resets").unlink()
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
    assert (folder / "stalled").exists()


def test_a_lost_node_costs_only_its_unfinished_episodes(cluster, train, tmp_path, caplog):
    env = {"name": Stalling, "folder": str(tmp_path)}
    given = {"env": env, "judge": "games:lefts"}
    alone = train("alone", **given)
    played = Counter((tmp_path / "resets").read_text().splitlines())
    with losing(cluster, tmp_path):
        spread = train("spread", compute={"rollout_workers": 2, "judge_workers": 2}, **given)
    assert_same(spread, alone)
    again = Counter((tmp_path / "resets").read_text().splitlines()) - played
    assert sorted(again.elements()) == sorted((tmp_path / "stalled").read_text().splitlines())
    assert "A rollout worker was lost" in caplog.text
    # Workers are counted. In the first update they still have the held-out tasks in their caches.
    assert rows(spread)[1]["tokens"] >= rows(alone)[1]["tokens"]


def test_learners_that_lose_a_node_go_on_from_the_checkpoint(cluster, train, tmp_path):
    given = {"env": {"name": Stalling, "folder": str(tmp_path), "anywhere": True}}
    alone = train("alone", **given)
    with losing(cluster, tmp_path):
        spread = train("spread", compute={"learners": 2, "cpus": 2}, **given)
    assert_same(spread, alone)


def test_a_sharded_model_learns_from_branches_that_workers_play(cluster, train):
    """Every weight learns. The run begins in one process, and resumes in two and then in one."""
    given = {"env": ForkedCoins, "method": "vineppo", "tasks": 2, "samples": 4}
    given |= {"lora_rank": 0, "kl": 0.1, "adam_epsilon": 1e-4}
    alone = train("alone", **given, updates=4)
    train("spread", **given, updates=1)
    compute = {"learners": 2, "shard": True, "rollout_workers": 1}
    train("spread", **given, resume=True, updates=3, compute=compute)
    compute = {"learners": 0, "shard": False, "rollout_workers": 0}
    spread = train("spread", **given, resume=True, updates=4, compute=compute)
    assert course(spread, "episodes") == course(alone, "episodes")
    assert rows(spread)[1]["branches"] > 0
    assert max(row["logprob_gap"] for row in rows(spread)) < 1e-4  # the worker had the weights
    for key in ("grad_norm", "kl"):
        wanted = [row[key] for row in rows(alone)]
        assert [row[key] for row in rows(spread)] == pytest.approx(wanted, rel=1e-3, abs=1e-7)
    ours, theirs = (load_file(run / "model" / "model.safetensors") for run in (spread, alone))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)


def test_the_driver_keeps_its_gpu_from_the_workers(train, monkeypatch, caplog):
    """Ray is told of three GPUs that are not there."""
    import ray

    from perstep.api import trainer_setup  # noqa: F401 (it binds the real choice of device)
    from perstep.cluster import reservation

    class Placed(Echo):
        def step(self, action):
            *answer, info = super().step(action)
            return *answer, info | {"gpu": os.environ["CUDA_VISIBLE_DEVICES"]}

    def wait_until_free(gpus):
        for _ in range(1200):
            if ray.available_resources().get("GPU", 0) == gpus:
                return
            time.sleep(0.05)
        pytest.fail(f"Ray has {ray.available_resources()} free")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.setattr("perstep.engine.hardware.choose_device", lambda _: torch.device("cuda", 1))
    with two_nodes(gpus=3):
        run = train("run", env=Placed, device="cpu", updates=1, compute={"rollout_workers": 2})
        assert {step.meta["gpu"] for e in perstep.read(run) for step in e.steps} == {"4", "7"}
        wait_until_free(3)
        with pytest.raises(InputError, match="needs 4 GPUs, and the cluster has 3"):
            train("crowded", env=Placed, device="cpu", compute={"rollout_workers": 3})
        wait_until_free(3)
        with ExitStack() as stack:
            assert reservation.reserve("4", Compute(gpus=0.5), stack)
            wait_until_free(2.5)
            assert not reservation.reserve("6", Compute(), stack)
    assert "GPU 6, which is not among those that Ray has free" in caplog.text


def listeners():
    tables = (Path("/proc/net", name).read_text().splitlines()[1:] for name in ("tcp", "tcp6"))
    found = (line.split() for table in tables for line in table)
    return {row[1].partition(":")[0] for row in found if row[3] == "0A"}


def unroutable():
    """Count the tries at an address outside this namespace."""
    names, counts = map(str.split, Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


def test_a_private_cluster_keeps_to_loopback_and_to_the_bound_on_staleness(train):
    class Watching(Echo):
        def step(self, action):
            *answer, info = super().step(action)
            return *answer, info | {"listeners": sorted(listeners()), "home": str(Path.home())}

    before, variables = unroutable(), dict(os.environ)
    compute = {"learners": 2, "rollout_workers": 1, "staleness": 2}
    run = train("run", env=Watching, compute=compute, updates=5)
    batches = [perstep.read(path) for path in sorted(run.glob("episodes/*"))]
    steps = [[step for episode in batch for step in episode.steps] for batch in batches]
    assert [{step.tokens.version for step in own} for own in steps] == [{0}, {0}, {0}, {1}, {2}]
    assert [row.get("staleness", 0) for row in rows(run)] == [0, 1, 2, 2, 2]
    assert rows(run)[0]["logprob_gap"] < 1e-5 < rows(run)[2]["logprob_gap"]
    loopback = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
    assert set() < set(steps[-1][-1].meta["listeners"]) <= loopback
    assert unroutable() == before
    assert steps[0][0].meta["home"] == str(Path.home())
    assert list(Path.home().glob("*ray*")) == []
    assert {k: v for k, v in os.environ.items() if k in variables} == variables


def test_run_gives_the_same_log_and_names_what_kills_its_workers(cluster, model_folder):
    class Crashing(Echo):
        def step(self, action):
            os._exit(1)

    given = {"env": Echo, "model": model_folder, "tasks": 5, "samples": 2}
    alone, spread = perstep.run(**given), perstep.run(**given, compute={"rollout_workers": 2})
    assert [(e.id, [s.text for s in e.steps]) for e in spread] == [
        (e.id, [s.text for s in e.steps]) for e in alone
    ]
    with FakeServer("left") as server, pytest.raises(InputError, match="lost 3 times"):
        perstep.run(env=Crashing, model=server.url, compute={"rollout_workers": 1})


def test_a_worker_gives_a_restarted_sampler_its_weights_again(cluster, train, model_folder):
    with Sampler(model_folder, "vllm") as server:
        for rank in (4, 0):
            samples = iter(range(10**6))
            server.before = lambda route, _, samples=samples: (
                server.restart() if "completions" in route and next(samples) == 100 else None
            )
            compute = {"sampler": server.url, "rollout_workers": 1}
            run = train(f"rank-{rank}", env=Coins, lora_rank=rank, compute=compute)
            assert max(row["logprob_gap"] for row in rows(run)) < 1e-4
            assert (next(samples) > 100, any(row.get("failed") for row in rows(run))) == (1, 0)


def test_a_comparison_on_workers_equals_one_in_this_process(model_folder, tmp_path):
    given = {"env": Coins, "model": model_folder, "seeds": 1} | SMALL
    here = perstep.compare(["grpo", "gigpo"], out=tmp_path / "here", **given)
    there = perstep.compare(["grpo", "gigpo"], out=tmp_path / "there", workers=2, **given)
    for name, result in here.methods.items():
        own, spread = (r.curves[0] for r in (result, there.methods[name]))
        assert [point[:3] for point in own] == [point[:3] for point in spread]


def test_workers_score_whole_groups_by_rewards_that_have_no_name(cluster, train):
    scale = 0.1

    def longer(completions, trainer_state, **_):
        assert threading.current_thread() is threading.main_thread()
        shortest = min(map(len, completions))
        return [scale * (len(text) - shortest) + trainer_state.global_step for text in completions]

    rows = [{"prompt": f"Say {number}."} for number in range(10)]
    given = {"env": {"name": "prompts", "data": rows, "rewards": [longer]}, "max_tokens": 6}
    compute = {"address": cluster.address, "rollout_workers": 2}
    assert_same(train("spread", compute=compute, **given), train("alone", **given))
