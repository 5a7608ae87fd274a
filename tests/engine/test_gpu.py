"""The engine and whole runs on CUDA. `pytest -m gpu` runs them.

Each also runs on the CPU, so that the test itself is known to work.
"""

import json

import pytest
import torch

import perstep
from perstep.core.settings import ModelSettings
from perstep.engine.core import Engine
from perstep.engine.network import Network
from perstep.engine.packing import ScoreRequest
from perstep.engine.sampling import Sample
from perstep.engine.scoring import Scorer

import tiny
from games import Echo

WIDE = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.03}  # as flex attention needs
CASES = [
    ("llama", torch.float32, 1e-3),
    *((kind, torch.bfloat16, 0.05) for kind in ("qwen3", "gemma2", "gpt_oss", "qwen3_5_text")),
]
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def long_tree():
    generator = torch.Generator().manual_seed(0)
    trunk = torch.randint(3, 99, (500,), generator=generator).tolist()
    tails = torch.randint(3, 99, (6, 40), generator=generator).tolist()
    return [
        ScoreRequest((*trunk[: 500 - 9 * i], *own[:30]), (*own[30:],))
        for i, own in enumerate(tails)
    ]


def gradient(model):
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])


@pytest.mark.parametrize(("kind", "dtype", "tolerance"), CASES)
def test_a_tree_has_the_values_and_gradient_of_stock_rows(device, kind, dtype, tolerance):
    stock, ours = (tiny.model(kind, **tiny.TREE[kind] | WIDE) for _ in range(2))
    wanted = torch.cat([tiny.stock_logprobs(stock, *request[:2]) for request in long_tree()])
    wanted.sum().backward()
    network = Network(ours.to(device), dtype)
    got = torch.full_like(wanted, torch.nan)
    for scores in Scorer(network, 520, checkpointing=True).packs(long_tree()):
        scores.logprobs.sum().backward()
        got[scores.places.cpu()] = scores.logprobs.detach().cpu()
    assert network.obstacle is None
    assert network.fuses_scoring == (device == "cuda")
    assert (got - wanted).abs().max() < tolerance
    assert (gradient(ours) - gradient(stock)).norm() < tolerance * gradient(stock).norm()


@pytest.mark.parametrize(("kind", "dtype", "tolerance"), CASES)
def test_samples_from_pages_have_the_log_probs_of_stock_rows(device, kind, dtype, tolerance):
    stock, ours = (tiny.model(kind, **tiny.TREE[kind] | WIDE) for _ in range(2))
    engine = Engine(Network(ours.to(device), dtype), None, ModelSettings())
    samples = [Sample(request.context, (n,), 3 + n) for n, request in enumerate(long_tree())]
    engine.sampler.step(samples)
    while len(engine.sampler):
        engine.sampler.step()
    assert engine.network.fuses_sampling == (device == "cuda")
    for sample in samples:
        wanted = tiny.stock_logprobs(stock, sample.context, sample.action)
        assert sample.logprobs == pytest.approx(wanted.tolist(), abs=tolerance)


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_a_run_learns_from_what_it_sampled_and_resumes(device, lora_rank, tmp_path):
    model, out = tiny.save(tmp_path / "model", tiny.model(**WIDE)), tmp_path / "run"
    given = {"tasks": 4, "eval_episodes": 4, "lora_rank": lora_rank, "dtype": "bfloat16"}
    perstep.train(env=Echo, model=model, out=out, device=device, updates=1, **given)
    perstep.train(out=out, resume=True, updates=2)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["update"] for row in rows] == [1, 2]
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 0.05 for row in rows)
