"""How many episodes the best tuned rival needs to reach a target, over how many the default needs.

The target is 80% of the way from the starting policy's return to the best possible. Returns are
exact, by dynamic programming. Seed n plays layout n of each task; tuning uses other layouts.
"""

import argparse
import gc
import json
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import learners
import numpy as np
from long_tasks import Checklist, Inbox, KeyDoor, Lake, Sealed
from outside_tasks import DoorKey, Sokoban

from perstep.audit.exact import rules_of
from perstep.evaluate.curve_plot import draw
from perstep.evaluate.learning_curves import Point, compare_curves, geometric, reached
from perstep.rollout.tasks import Task

TARGET, MOST_UPDATES, MOST_IN_TUNING = 0.8, 150, 80
TUNED = Path(__file__).with_name("tuned.json")  # what --full chose
DEFAULT = "auto"
TASKS = {
    "lake": Lake,
    "key_door": KeyDoor,
    "inbox": Inbox,
    "sealed": Sealed,
    "checklist": Checklist,
    "minigrid": DoorKey,
    "sokoban": Sokoban,
}
# What each rival may choose besides its learning rate. The default chooses nothing else.
RIVALS = {
    "grpo": [{}],
    "reinforce++": [{"gamma": 0.0}, {"gamma": 0.8}, {"gamma": 0.95}],
    "gigpo": [{"gamma": 0.95}, {"gamma": 0.8}],
    "graphgpo": [{"gamma": 0.1}, {"gamma": 0.8}],
    "gagpo": [{"gamma": 0.95}, {"gamma": 0.8}],
}
BY_STATE = ("gigpo", "graphgpo", "gagpo")


class Learner(NamedTuple):
    """A policy, what it is measured on and tuned on, and the rates that it tries."""

    train: Callable
    tasks: tuple[str, ...]
    rivals: tuple[str, ...]
    seeds: range
    tuning_seeds: range
    rates: tuple[float, ...]


LEARNERS = {
    "tabular": Learner(
        learners.table,
        tuple(TASKS),
        tuple(RIVALS),
        range(20),
        range(100, 108),
        (0.4, 0.8, 1.6, 3.2, 6.4),
    ),
    "language_model": Learner(
        learners.off_engine,
        ("lake", "key_door", "inbox", "sealed", "checklist"),
        ("grpo",),
        range(5),
        range(100, 103),
        (7e-4, 2e-3, 6e-3),
    ),
}


@cache
def solved(task, layout):
    """Return a layout's rules, and its best possible return."""
    rules = rules_of(task(layout), Task("", 0))
    return rules, rules.solve(None, task.horizon)[1][0, 0]


def curve(train, task, method, settings, seed, most=MOST_UPDATES):
    """Return the share of the way to the best return before each update, up to the target."""
    logging.getLogger("perstep").setLevel(logging.ERROR)
    (rules, best), points, start = solved(task, seed), [], None
    policies = train(partial(task, layout=seed), rules, method, settings, seed)
    for done, policy in enumerate(islice(policies, most + 1)):
        value = rules.solve(policy, task.horizon)[1][0, 0]
        start = value if start is None else start
        points.append(Point((value - start) / (best - start), done * learners.GROUP))
        if points[-1].value >= TARGET:
            break
    return points


def episodes_of(curves):
    """Return each run's episodes to the target. A miss counts as its whole budget."""
    return np.array([reached(points, TARGET).episodes for points in curves])


def options_of(method, task):
    """Where no declared state recurs, a rival that compares states may match observations."""
    options = RIVALS.get(method, [{}])
    if method in BY_STATE and issubclass(task, Inbox):
        return options + [option | {"state_key": "observation"} for option in options]
    return options


def tune(learner, task, method, pool):
    """Choose among a method's options at the middle rate, and then among the rates."""

    @cache
    def cost(trial):
        run = partial(curve, learner.train, task, method, dict(trial), most=MOST_IN_TUNING)
        curves = list(pool.map(run, learner.tuning_seeds))
        return geometric(episodes_of(curves)).value, -np.mean([c[-1].value for c in curves])

    def best(trials):
        return min(trials, key=lambda trial: cost(tuple(trial.items())))

    middle = {"learning_rate": learner.rates[len(learner.rates) // 2]}
    chosen = best(middle | option for option in options_of(method, task))
    return best(chosen | {"learning_rate": rate} for rate in learner.rates)


def measure(learner, task, tuned, pool):
    """Return the comparison of the tuned methods on one task."""
    running = {
        method: pool.map(partial(curve, learner.train, task, method, settings), learner.seeds)
        for method, settings in tuned.items()
    }
    runs = {method: dict(zip(learner.seeds, own, strict=True)) for method, own in running.items()}
    return compare_curves(runs, "share of the way to the best", TARGET, tuned)


def summary(comparisons):
    """Return the ratios over all tasks and on each. The best rival is chosen by these results."""
    by_task, over_best, over_grpo = {}, [], []
    for task, comparison in comparisons.items():
        results = comparison.methods
        costs = {method: episodes_of(own.curves.values()) for method, own in results.items()}
        rivals = (method for method in results if method in RIVALS)
        rival = min(rivals, key=lambda method: results[method].to_target["episodes"].value)
        over_best.append(costs[rival] / costs[DEFAULT])
        over_grpo.append(costs["grpo"] / costs[DEFAULT])
        methods = {
            method: {"settings": own.settings, "missed": own.missed}
            | {"episodes": own.to_target["episodes"].value, "by_seed": costs[method].tolist()}
            for method, own in results.items()
        }
        ratio = geometric(over_best[-1]).model_dump()
        by_task[task] = {"best_rival": rival, "over_best_rival": ratio, "methods": methods}

    def over_tasks(ratios):
        return geometric(
            [geometric(of_seed).value for of_seed in np.transpose(ratios)]
        ).model_dump()

    worst = min(found["over_best_rival"]["value"] for found in by_task.values())
    ratios = {"over_best_rival": over_tasks(over_best), "over_grpo": over_tasks(over_grpo)}
    return ratios | {"worst_over_best_rival": worst, "tasks": by_task}


def plot(comparisons, path):
    from matplotlib.figure import Figure

    figure = Figure((13, 5.6), layout="constrained")
    panels = figure.subplots(2, 4, sharey=True).ravel()
    for axes, (task, comparison) in zip(panels, comparisons.items(), strict=False):
        draw(comparison, axes, "episodes")
        axes.set(title=task, xscale="log", xlim=(learners.GROUP, 2000), ylim=(-0.05, 1))
    for axes in panels[len(comparisons) :]:
        axes.axis("off")
    panels[0].set_ylabel("share of the way to the best")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.savefig(path, dpi=90)


def show(name, found):
    for task, own in found["tasks"].items():
        costs = ", ".join(f"{m} {result['episodes']:.0f}" for m, result in own["methods"].items())
        print(f"{name}, {task}: {own['over_best_rival']['value']:.2f}x ({costs})", file=sys.stderr)


def _start_worker():
    gc.freeze()  # or else every collection walks through torch's objects


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--full", action="store_true", help="tune first, and save the choices")
    parser.add_argument("--learner", action="append", choices=LEARNERS)
    parser.add_argument("--task", action="append", choices=TASKS)
    parser.add_argument("--also", action="append", default=[], help="a method, tuned by its rate")
    parser.add_argument("--plot", type=Path, help="an image of the first learner's curves")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    tuned, details = json.loads(TUNED.read_text()), {}
    with ProcessPoolExecutor(given.workers, get_context("spawn"), _start_worker) as pool:
        for name in given.learner or LEARNERS:
            learner, comparisons = LEARNERS[name], {}
            for task in given.task or learner.tasks:
                known, chosen = tuned.setdefault(name, {}).setdefault(task, {}), {}
                for method in [DEFAULT, *learner.rivals, *given.also]:
                    if given.full or method not in known:
                        known[method] = tune(learner, TASKS[task], method, pool)
                    chosen[method] = known[method]
                if given.full:
                    TUNED.write_text(json.dumps(tuned, indent=2) + "\n")
                comparisons[task] = measure(learner, TASKS[task], chosen, pool)
                show(name, summary({task: comparisons[task]}))
            if given.plot and not details:
                plot(comparisons, given.plot)
            details[name] = summary(comparisons)
            ratio, (low, high) = details[name]["over_best_rival"].values()
            print(f"{name}: {ratio:.2f}x ({low:.2f} to {high:.2f})", file=sys.stderr)
    if given.json:
        first = next(iter(details.values()))
        figures = {"over_best_rival": first["over_best_rival"]["value"]}
        figures |= {"worst_over_best_rival": first["worst_over_best_rival"]}
        figures |= {name: found["over_grpo"]["value"] for name, found in details.items()}
        print(json.dumps(figures | {"details": details}))


if __name__ == "__main__":
    main()
