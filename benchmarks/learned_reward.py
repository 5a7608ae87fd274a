"""Whether a learned step reward trains a policy in fewer episodes than the outcome alone.

The task has twenty steps, one score at the end and no recurring state. Policy and reward model
are small transformers that start from nothing, so every episode that either sees is counted. The
target and the exact returns are those of sample_efficiency.py.
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from learners import on_engine
from long_tasks import Sealed
from sample_efficiency import TARGET, curve, episodes_of

from perstep.cli.compare import show
from perstep.evaluate.learning_curves import compare_curves, geometric

SEEDS, TUNING_SEEDS = range(5), range(100, 103)
TUNED = Path(__file__).with_name("tuned.json")
MOST_UPDATES = 120
RATES = (1.4e-3, 2.8e-3, 5.6e-3, 1.1e-2)
METHODS = {
    "grpo": {},
    "istar-recall": {"reward.learning_rate": 1e-3},
    "prime": {},
    "istar": {},
    "redistribute": {"sharpness": 10},
}
TUNED_METHODS = ("grpo", "istar-recall")  # the others take GRPO's rate


def curves(pool, method, rate, seeds):
    settings = METHODS[method] | {"learning_rate": rate}
    return pool.map(partial(curve, on_engine, Sealed, method, settings, most=MOST_UPDATES), seeds)


def tune(pool, method):
    """Return the learning rate that needed the fewest episodes on other layouts."""
    runs = [curves(pool, method, rate, TUNING_SEEDS) for rate in RATES]
    return RATES[np.argmin([geometric(episodes_of(found)).value for found in runs])]


def measure(pool, tuned):
    rates = dict.fromkeys(METHODS, tuned["grpo"]) | tuned
    running = {method: curves(pool, method, rates[method], SEEDS) for method in METHODS}
    runs = {method: dict(zip(SEEDS, found, strict=True)) for method, found in running.items()}
    settings = {method: METHODS[method] | {"learning_rate": rates[method]} for method in METHODS}
    return compare_curves(runs, "share of the way to the best", TARGET, settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--full", action="store_true", help="tune first, and save the choices")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    tuned = json.loads(TUNED.read_text())
    with ProcessPoolExecutor(given.workers, get_context("spawn")) as pool:
        if given.full:
            tuned["learned_reward"] = {method: tune(pool, method) for method in TUNED_METHODS}
            TUNED.write_text(json.dumps(tuned, indent=2) + "\n")
        results = measure(pool, tuned["learned_reward"])
    if given.json:
        print(results.model_dump_json())
    else:
        show(results)


if __name__ == "__main__":
    main()
