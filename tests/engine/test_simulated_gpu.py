"""The CUDA branches on the meta device, which refuses mixed devices and waits for values."""

import gc
import sys

import gpu_engine
import long_episodes
import pytest
import torch
from long_episodes import random_ids
from simulated import model_of, simulated
from torch._dynamo.testing import CompileCounter

from perstep.engine import flex
from perstep.engine.cache import PagedCache
from perstep.engine.layout import NO_WINDOW, TILE, Scoring
from perstep.engine.packing import ScoreRequest
from perstep.engine.paged_layout import PagedLayout, Pools, Run
from perstep.engine.pages import Pages, Path
from perstep.engine.sampling import Sample
from perstep.engine.scheduler import Sampler
from perstep.engine.scoring import Scorer
from perstep.engine.tree import Tree
from perstep.engine.tree_layout import TreeLayout

FEW_LAYERS = {
    "Qwen3-8B": {"num_hidden_layers": 3},
    "Qwen3.5-9B": {"num_hidden_layers": 4},
    "Nemotron-H": {},
    "LFM2": {},
}


def episode(length):
    return [ScoreRequest(random_ids(length - 2, 0), (3, 4))]


def learn(scorer, requests):
    for scores in scorer.packs(requests):
        scores.logprobs.sum().backward()


@pytest.mark.parametrize("name", FEW_LAYERS)
@torch.inference_mode()
def test_every_decode_step_is_the_same_operators_on_the_same_shapes(name):
    """A graph can be captured of that. No operator copies keys, however long the context is."""
    with simulated(name, **FEW_LAYERS[name]) as (network, device):
        cache, steps = PagedCache(network, None, 2048), []
        paths = [cache.hold(random_ids(124 + 128 * n, n)) for n in range(8)]
        for batch in (*[paths] * 5, paths[:7], paths[3:]):
            device.operators.clear()
            with device:
                cache.read(batch)
            steps.append(device.operators.copy())
            for path in batch:
                cache.extend(path, (5,))
        assert steps[-3] == steps[-2] == steps[-1]
        assert steps[-1].total() < 200 * network.config.num_hidden_layers + 100
        device.peak = before = device.taken
        with device:
            cache.read(paths[3:])
        assert device.peak - before < 2**23 + 8 * 8 * network.sizes.state


@pytest.mark.parametrize("name", FEW_LAYERS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_estimate_of_a_pass_is_an_upper_bound(name, checkpointing):
    with simulated(name, **FEW_LAYERS[name]) as (network, device):
        before, sizes = device.taken, network.sizes
        with device:
            learn(Scorer(network, None, checkpointing), episode(1024))
    estimate = 1024 * (sizes.checkpointed if checkpointing else sizes.activations)
    assert device.peak - before < estimate < (4 if checkpointing else 2) * (device.peak - before)


@pytest.mark.slow
@pytest.mark.parametrize(("free", "checkpoints"), [(4e9, False), (2e9, True)])
def test_an_episode_that_is_far_too_long_for_one_pass_fits_by_default(free, checkpoints):
    with simulated("Qwen3-8B", num_hidden_layers=6) as (network, device):
        device.total = device.taken + free
        assert 8192 * network.sizes.activations > 2 * free
        with device:
            learn(Scorer(network), episode(8192))
    assert network.checkpoints == checkpoints


def test_a_pass_that_runs_out_of_memory_is_tried_again_smaller(caplog):
    with simulated("Qwen3-8B", num_hidden_layers=3) as (network, device):
        device.total, scorer = device.taken + 2e9, Scorer(network, 4096, checkpointing=False)
        with device:
            scorer.retrying(lambda: learn(scorer, episode(4096)))
    assert device.failures == caplog.text.count("ran out of memory") == 1


def test_the_cache_follows_the_free_memory_and_gives_it_back():
    with simulated("Qwen3-8B", num_hidden_layers=2, num_key_value_heads=32) as (network, device):
        before, cache = device.taken, PagedCache(network, None, 2048)
        device.total = before + 4e9
        with device, torch.inference_mode():
            for task in range(8):
                cache.read([path := cache.hold(random_ids(12_000, task))])
                cache.release(path)
        assert 2.4e9 < cache.nbytes < 2.9e9 < 8 * 12_000 * network.sizes.token
        gc.disable()
        cache.clear()
        gc.enable()
        assert device.taken - before < 1e6


@pytest.mark.slow
def test_the_kernel_is_compiled_a_few_times_however_sizes_vary(monkeypatch):
    counter, compile_ = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **given: compile_(f, backend=counter, **given))
    kernel = flex._kernel.__wrapped__()
    monkeypatch.setattr(flex, "_kernel", lambda: kernel)
    torch._dynamo.reset()

    def layouts(size):
        tree, pages = Tree(), Pages(TILE)
        paths = [Path() for _ in range(8)]
        for branch, path in enumerate(paths):
            tree.insert(sequence := (0,) * 150 + (branch,) * (20 * size + 101))
            pages.extend(path, sequence)
            pages.place(path, 0)
        pools = Pools(pages)
        for start in (0, len(sequence) - 1):
            yield PagedLayout([Run(p, start, len(p)) for p in paths], pools, torch.device("cpu"))
        yield TreeLayout(tree, torch.device("cpu"), start=size)

    counts = []
    for size in (3, 4, 9, 11, 14):
        for layout in layouts(size):
            query, key = torch.ones(4, len(layout.tokens), 16), torch.ones(2, layout.slots, 16)
            for window in (NO_WINDOW, 50 + size):
                with torch.inference_mode():
                    flex.attend(layout, query, key, key.clone(), Scoring(0.25, window))
        counts.append(counter.frame_count)
    assert 3 <= counts[2] == counts[-1] <= 9


def test_the_scheduler_keeps_long_episodes_that_do_not_all_fit():
    """The benchmark at an eighth of its size, on a device with room for two thirds of it."""
    report = long_episodes.sampling(16.5e9 + 7e9, tasks=4, prompt=1000, longest=3000)
    assert 0.8 < report["distinct_share"] < 1
    assert report["mean_batch"] > 8


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_a_cpu():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 4096}
    model = model_of("Qwen3-0.6B", "cpu", num_hidden_layers=1, **sizes)
    report = gpu_engine.measure(model, tasks=1, prompt=50, longest=600, long=1000)
    assert report["logprob_gap"] < 0.01
    assert report["learning_vs_stock"] > 0


def test_the_host_runs_no_more_python_for_a_token_of_a_long_context():
    def lines_of_a_step(length):
        with simulated("Qwen3-8B", num_hidden_layers=1) as (network, _):
            sampler, lines = Sampler(PagedCache(network, None, 2048)), []
            long_episodes.leave_out(network)
            sampler.step([Sample(random_ids(length, n), (n,), 9) for n in range(8)])
            sampler.step()

            def trace(frame, event, _):
                lines.append(event)
                return trace

            before = sys.gettrace()
            gc.collect()
            sys.settrace(trace)
            try:
                sampler.step()
            finally:
                sys.settrace(before)
        return len(lines)

    short, long = map(lines_of_a_step, (1030, 32_774))
    assert 100 < long < 1.02 * short
