"""How many episodes GRPO needs to reach a target, over how many `graph` needs.

The target is 80% of the way from the starting policy's return to the best possible. Returns are
exact, by dynamic programming. Seed n plays layout n of each task; tuning uses other layouts.
"""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice, product
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import learners
import numpy as np
from long_tasks import TASKS

from perstep.audit.exact import rules_of
from perstep.evaluate.bootstrap import interval
from perstep.rollout.tasks import Task

TARGET, MOST_UPDATES = 0.8, 400
TUNED = Path(__file__).with_name("tuned.json")  # what --full chose


class Learner(NamedTuple):
    """How a policy is measured and how it is tuned, and the range of its learning rates."""

    train: Callable
    seeds: range
    tune: Callable
    tuning_seeds: range
    rates: tuple[float, float]


_SMOL = partial(learners.on_engine, model="HuggingFaceTB/SmolLM2-135M-Instruct")
LEARNERS = {
    "tabular": Learner(learners.table, range(30), learners.table, range(100, 112), (0.4, 3.2)),
    "language_model": Learner(
        learners.on_engine, range(5), learners.off_engine, range(100, 105), (7e-4, 7e-3)
    ),
    "smollm2": Learner(_SMOL, range(3), _SMOL, range(100, 101), (1.2e-4, 1e-3)),
}
# A name, its method, and the discounts that it may try. Each has six trials in all.
METHODS = {
    "grpo": ("grpo", [{}]),
    "graph": ("graph", [{"gamma": 1.0}, {"gamma": 0.8}]),
    "graph-undiscounted": ("graph", [{}]),
    "gigpo": ("gigpo", [{"gamma": 0.95}, {"gamma": 0.8}]),
}
TRIALS = 6


def curve(train, task, method, settings, seed, most=MOST_UPDATES):
    """Return the share of the way to the best return before each update, up to the target."""
    logging.getLogger("perstep").setLevel(logging.ERROR)
    make_env = partial(task, layout=seed)
    rules, horizon = rules_of(make_env(), Task("", 0)), task.horizon
    best, returns = rules.solve(None, horizon)[1][0, 0], []
    for policy in islice(train(make_env, rules, method, settings, seed), most + 1):
        returns.append(rules.solve(policy, horizon)[1][0, 0])
        if returns[-1] - returns[0] >= TARGET * (best - returns[0]):
            break
    progress = (np.array(returns) - returns[0]) / (best - returns[0])
    sys.stderr.write(
        f"{task.__name__} {method} {settings} seed {seed}: {cost(progress)} episodes\n"
    )
    return progress


def cost(progress):
    """Episodes played. A run that never gets there counts as its whole budget."""
    return (len(progress) - 1) * learners.GROUP


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def tune(learner, task, method, pool):
    """Return the settings, of those tried, that needed the fewest episodes on other layouts."""
    options = METHODS[method][1]
    rates = np.geomspace(*learner.rates, TRIALS // len(options))
    trials = [{"learning_rate": float(f"{r:.2g}")} | option for r in rates for option in options]
    seeds, tried = (
        learner.tuning_seeds,
        partial(curve, learner.tune, TASKS[task], METHODS[method][0]),
    )
    runs = [pool.map(partial(tried, t), seeds) for t in trials]
    return trials[np.argmin([geometric_mean(list(map(cost, curves))) for curves in runs])]


def measure(learner, tuned, tasks, methods, pool):
    """Return the ratio and the results behind it, and the curves by task and method."""
    seeds = learner.seeds
    runs = {
        (task, method): pool.map(
            partial(curve, learner.train, TASKS[task], METHODS[method][0], tuned[task][method]),
            seeds,
        )
        for task, method in product(tasks, methods)
    }
    curves = {pair: list(running) for pair, running in runs.items()}
    costs = {pair: np.array(list(map(cost, found))) for pair, found in curves.items()}

    def compare(tasks, method="graph"):
        ratios = np.array([costs[task, "grpo"] / costs[task, method] for task in tasks])
        ends = interval(lambda drawn: geometric_mean(ratios[:, drawn]), len(seeds))
        return {"ratio": geometric_mean(ratios), "interval": ends}

    def describe(task, method):
        return {
            "settings": tuned[task][method],
            "episodes": geometric_mean(costs[task, method]),
            "by_seed": costs[task, method].tolist(),
            "missed": sum(bool(run[-1] < TARGET) for run in curves[task, method]),
        }

    by_task = {t: compare([t]) | {m: describe(t, m) for m in methods} for t in tasks}
    others = {method: compare(tasks, method) for method in methods[2:]}
    return compare(tasks) | by_task | others, curves


def plot(curves, tasks, methods, path):
    """Draw each seed thin and the mean thick. A run that has reached the target stays there."""
    from matplotlib.figure import Figure

    figure = Figure((3.6 * len(tasks), 2.6 * len(curves)), layout="constrained")
    grid = figure.subplots(len(curves), len(tasks), squeeze=False, sharey=True)
    episodes = learners.GROUP * np.arange(1, MOST_UPDATES + 1)
    for (learner, found), row in zip(curves.items(), grid, strict=True):
        for task, axes in zip(tasks, row, strict=True):
            for number, method in enumerate(methods):
                runs = [np.pad(r[1:], (0, MOST_UPDATES), "edge") for r in found[task, method]]
                runs = np.minimum([run[:MOST_UPDATES] for run in runs], TARGET)
                axes.plot(episodes, runs.T, f"C{number}", linewidth=0.5, alpha=0.25)
                axes.plot(episodes, runs.mean(0), f"C{number}", linewidth=2, label=method)
            axes.set(
                title=f"{learner}: {task}", xscale="log", xlabel="episodes", ylim=(-0.05, 0.85)
            )
        row[0].set_ylabel("share of the way to the best")
    lines = grid[0, 0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside upper center", ncols=len(methods), frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--full", action="store_true", help="tune first, and save the choices")
    parser.add_argument("--learner", action="append", choices=LEARNERS)
    parser.add_argument("--task", action="append", choices=TASKS)
    parser.add_argument("--also", action="append", choices=METHODS, default=[], help="a method")
    parser.add_argument("--plot", type=Path, help="an image of the curves")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    tasks, methods = given.task or list(TASKS), list(dict.fromkeys(["grpo", "graph", *given.also]))
    tuned, details, curves = json.loads(TUNED.read_text()), {}, {}
    with ProcessPoolExecutor(given.workers, get_context("spawn")) as pool:
        for name in given.learner or ["tabular", "language_model"]:
            learner, known = LEARNERS[name], tuned.setdefault(name, {})
            for task, method in product(tasks, methods):
                if given.full:
                    known.setdefault(task, {})[method] = tune(learner, task, method, pool)
                    TUNED.write_text(json.dumps(tuned, indent=2) + "\n")
                elif method not in known.get(task, ()):
                    parser.error(f"{method} has not been tuned for {name} on {task}: add --full")
            details[name], curves[name] = measure(learner, known, tasks, methods, pool)
    if given.plot:
        plot(curves, tasks, methods, given.plot)
    if given.json:
        print(json.dumps({name: d["ratio"] for name, d in details.items()} | {"details": details}))
        return
    for learner, found in details.items():
        for name, result in {"all tasks": found, **{task: found[task] for task in tasks}}.items():
            low, high = result["interval"]
            print(f"{learner}, {name}: {result['ratio']:.2f}x ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
