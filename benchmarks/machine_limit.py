"""How near the engine comes to this CPU's limits: products for learning, and memory for decoding.

The limits are measured too: the best rate of a large product, and of reading a gigabyte.
"""

import argparse
import json
import timeit

import torch
from update_speed import LORA_RANK, MODEL, SAMPLES, WORKLOADS, random_ids

from perstep.core.settings import ModelSettings
from perstep.engine import matrices
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.sampling import Sample


def least(work, times=3):
    return min(timeit.repeat(work, number=1, repeat=times))


def limits():
    x, weight, much = torch.randn(2048, 2048), torch.randn(2048, 2048), torch.ones(2**28)
    copy = matrices.lay_out(weight)
    seconds = min(least(lambda: x @ weight), least(lambda: matrices.times(x, copy)))
    return 2 * 2048**3 / seconds, much.nbytes / least(much.sum)


def learning(engine):
    """Return the seconds of a pass on the `tools` tree, and the FLOPs that it cannot do without."""
    work, config = WORKLOADS["tools"], engine.network.config
    length = work.context(work.turns - 1) + work.action
    rows = [
        (*random_ids(work.prompt, 0), *random_ids(length - work.prompt, 1, n))
        for n in range(SAMPLES)
    ]
    ends = [work.context(turn) for turn in range(work.turns)]
    requests = [
        ScoreRequest(row[:end], row[end : end + work.action]) for row in rows for end in ends
    ]

    def both_ways():
        for scores in engine.scorer.packs(requests):
            scores.logprobs.sum().backward()

    depths = [*range(work.prompt), *list(range(work.prompt, length)) * SAMPLES]
    head = config.vocab_size * config.hidden_size
    products = 4 * ((frozen(engine) - head) * len(depths) + head * len(requests) * work.action)
    attention = 12 * config.num_hidden_layers * config.hidden_size * sum(depths)
    return least(both_ways, 2), products + attention


def decoding(engine):
    samples = [Sample((*random_ids(32, 0),), (n,), max_tokens=64) for n in range(SAMPLES)]
    engine.sampler.step(samples)
    return least(engine.sampler.step, 30)


def frozen(engine):
    return sum(w.numel() for w in engine.network.model.parameters() if not w.requires_grad)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object")
    given = parser.parse_args()
    rate, bandwidth = limits()
    engine = Engine.load(ModelSettings(model=MODEL, device="cpu", dtype="float32"), LORA_RANK)
    step, (seconds, flops) = decoding(engine), learning(engine)
    report = {
        "learning_share_of_limit": flops / seconds / rate,
        "decoding_share_of_limit": 4 * frozen(engine) / step / bandwidth,
        "learning_seconds": seconds,
        "decode_step_seconds": step,
        "limit_gflops": rate / 1e9,
        "limit_gb_a_second": bandwidth / 1e9,
    }
    print(json.dumps(report, indent=None if given.json else 2))


if __name__ == "__main__":
    main()
