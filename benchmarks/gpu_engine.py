"""The episodes of long_episodes.py on a real GPU, with random weights and no network.

    make gpu

It samples them, learns from one task's, and learns from one long sequence. Stock `transformers`
then does a part of the same work with the same weights, which gives the ratios.
"""

import argparse
import json
import sys
import time
from contextlib import contextmanager

import torch
from long_episodes import ACTION, PROMPT, SAMPLES, play, random_ids, requests_of
from simulated import SHAPES, model_of
from trainers import generate

from perstep.core.settings import ModelSettings
from perstep.engine.core import Engine
from perstep.engine.network import Network
from perstep.engine.packing import ScoreRequest
from perstep.engine.sampling import Sample


@contextmanager
def measured(report, name):
    is_cuda = torch.cuda.is_available()
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    yield
    if is_cuda:
        torch.cuda.synchronize()
        report[f"{name}_peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    report[f"{name}_seconds"] = time.perf_counter() - started
    print(f"{name}: {report[f'{name}_seconds']:.1f} s", file=sys.stderr)


def first_turn(engine, prompts):
    engine.sampler.reset()
    engine.sampler.step(samples := [Sample(ids, (n,), ACTION) for n, ids in enumerate(prompts)])
    while len(engine.sampler):
        engine.sampler.step()
    return samples


def learn(engine, requests):
    def once():
        for scores in engine.scorer.packs(requests):
            scores.logprobs.mean().backward()

    engine.sampler.reset()
    engine.scorer.retrying(once)


def learn_as_stock(model, episodes, prompt):
    """One row an episode, with logits only where they are read."""
    for episode in episodes:
        places = [len(r.context) + i for r in requests_of(episode, prompt) for i in range(ACTION)]
        ids, places = (torch.tensor(x, device=model.device) for x in (episode, places))
        logits = model(ids[None], logits_to_keep=places - 1, use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits.float(), ids[places]).backward()


def measure(model, tasks=16, prompt=PROMPT, longest=8192, long=32_768):
    engine, report = Engine(Network(model), None, ModelSettings()), {}
    prompts = [random_ids(prompt, task) for task in range(min(tasks, 4)) for _ in range(SAMPLES)]
    with measured(report, "warm_up"):
        samples = first_turn(engine, prompts)
        learn(engine, requests := [ScoreRequest(s.context, s.action) for s in samples])
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    report["logprob_gap"] = (engine.scorer.logprobs(requests).cpu() - sampled).abs().mean().item()
    with measured(report, "first_turn"):
        first_turn(engine, prompts)
    with measured(report, "sampling"):
        episodes, batches = play(engine, tasks, prompt, longest)
    with measured(report, "learning"):
        learn(engine, [r for episode in episodes[:SAMPLES] for r in requests_of(episode, prompt)])
    with measured(report, "long"):
        learn(engine, requests_of(random_ids(long, 9), prompt)[:-1])
    network = engine.network
    report |= {"flex": network.fuses_sampling and network.fuses_scoring}
    report |= {"sampled_tokens_per_second": sum(batches) / report["sampling_seconds"]}
    model.set_attn_implementation("sdpa")
    with measured(report, "stock_first_turn"), torch.no_grad():
        generate(model, list(map(list, prompts)), ACTION)
    network.checkpoint_layers()  # whole rows do not fit otherwise
    with measured(report, "stock_learning"):
        learn_as_stock(model, episodes[:SAMPLES], prompt)
    for part in ("first_turn", "learning"):
        report[f"{part}_vs_stock"] = report[f"stock_{part}_seconds"] / report[f"{part}_seconds"]
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-8B", help="of the model")
    given = parser.parse_args()
    report = {"skipped": "there is no CUDA device"}
    if torch.cuda.is_available():
        report = measure(model_of(given.shape, "cuda")) | {"device": torch.cuda.get_device_name()}
    print(json.dumps(report, indent=None if given.json else 2))


if __name__ == "__main__":
    main()
