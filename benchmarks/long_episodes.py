"""Long episodes of Qwen3-8B's shape, on a simulated device of 80 GB.

    python benchmarks/long_episodes.py [--json] [--gigabytes 80]

Sampling runs the real batcher, scheduler, cache and tables, with the network left out. Learning
runs the real scorer and the model's own layers on tensors without values, and counts their bytes.
"""

import argparse
import asyncio
import gc
import json
import sys
import time

import numpy as np
import torch
from simulated import simulated

from perstep.core import threads
from perstep.core.settings import ModelSettings
from perstep.engine.batching import Batcher
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.sampling import Sample
from perstep.engine.scoring import Scorer
from perstep.engine.tree import Tree

MODEL = "Qwen3-8B"
TASKS, SAMPLES = 16, 4
PROMPT, ACTION, OBSERVATION, LONGEST = 2000, 100, 300, 8192
VOCABULARY = 4096  # of the stand-in logits: drawing from the real ones is the device's work
LENGTHS = (8192, 16_384, 32_768, 65_536, 131_072)


def random_ids(count, *seed):
    return tuple(np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist())


def play(engine, tasks=TASKS, prompt=PROMPT, longest=LONGEST):
    """Play all episodes at once. Return their last sequences, and the size of each decode step."""
    batcher, sizes, read = Batcher(engine.sampler), [], engine.sampler.cache.read

    def counted(sequences):
        sizes.append(len(sequences))
        return read(sequences)

    async def episode(task, number):
        context, turn = random_ids(prompt, task), 0
        with batcher.seat() as write:
            while True:
                await write(sample := Sample(context, (task, number, turn), ACTION))
                if len(context) + 2 * ACTION + OBSERVATION > longest:
                    return context + sample.action
                context += sample.action + random_ids(OBSERVATION, task, number, turn + 1)
                turn += 1

    async def every():
        return await asyncio.gather(*(episode(t, n) for t in range(tasks) for n in range(SAMPLES)))

    engine.sampler.cache.read = counted
    return threads.run(every(), patience=3600), sizes


def requests_of(episode, prompt=PROMPT):
    starts = range(prompt, len(episode), ACTION + OBSERVATION)
    return [ScoreRequest(episode[:start], episode[start : start + ACTION]) for start in starts]


def leave_out(network):
    """Have it compute nothing, and find all tokens equally likely."""
    logits = torch.zeros(TASKS * SAMPLES, VOCABULARY)
    network.hidden = lambda layout: torch.empty(len(layout.tokens), 1, device="meta")
    network.head = lambda hidden: lambda slots, columns: logits[: len(slots)]


def sampling(total, **sizes):
    with simulated(MODEL, total) as (network, _):
        leave_out(network)
        network.model.requires_grad_(False)  # or the engine would copy weights that have no values
        engine, started = Engine(network, None, ModelSettings()), time.perf_counter()
        episodes, batches = play(engine, **sizes)
        seconds = time.perf_counter() - started
    distinct = Tree()
    for episode in sorted(episodes):
        distinct.insert(episode[:-1])
    return {
        "distinct_share": len(distinct) / engine.computed,
        "mean_batch": float(np.mean(batches)),
        "host_tokens_per_second": sum(batches) / seconds,
    }


def learning(total, length):
    """Return the peak bytes of two episodes from one prompt, or None if they do not fit."""
    episodes = [random_ids(PROMPT, 0) + random_ids(length - PROMPT, 1, n) for n in range(2)]
    requests = [request for episode in episodes for request in requests_of(episode)]
    with simulated(MODEL, total) as (network, device):
        moments = [
            torch.empty_like(w) for w in 2 * [*network.model.parameters()] if w.requires_grad
        ]
        for moment in moments:
            device.take(moment)
        try:
            with device:
                for scores in Scorer(network).packs(requests):
                    scores.logprobs.sum().backward()
        except torch.OutOfMemoryError:
            return None
    print(f"{length} tokens fit in {device.peak / 1e9:.1f} GB", file=sys.stderr)
    return {"peak_gb": device.peak / 1e9, "checkpoints": network.checkpoints}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--gigabytes", type=float, default=80, help="of the device")
    given = parser.parse_args()
    total, fits = given.gigabytes * 1e9, {}
    report = sampling(total)
    print(report, file=sys.stderr)
    for length in LENGTHS:
        gc.collect()
        if not (found := learning(total, length)):
            break
        fits[length] = found
    report |= {"longest_tokens": max(fits, default=0), "details": fits}
    print(json.dumps(report, indent=None if given.json else 2))


if __name__ == "__main__":
    main()
