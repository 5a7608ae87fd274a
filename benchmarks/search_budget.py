"""Whether a search by steps solves more than independent episodes, for the same tokens.

SmolLM2-135M plays the two tasks of search_tasks.py. The baseline draws whole episodes until the
budget ends, and the same judge picks one. The strategy is chosen on tasks that are not measured.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from search_tasks import BUDGET, HELD_OUT_SEED, TASKS, TUNING_SEED

import perstep
from perstep.core.loading import name_of
from perstep.evaluate.bootstrap import interval, percentiles, resample

TUNED = Path(__file__).with_name("tuned.json")
BASELINE = "best-of-n"
TUNING_TASKS = {"lake": 64, "tally": 24}
TRIALS = {
    "greedy": [{"branches": n, "threshold": bar} for n in (8, 24) for bar in (0, 0.5)],
    "step-best-of-n": [{"branches": n} for n in (6, 12)],
    "beam": [{"branches": 4}],
    "dvts": [{"branches": 4}],
    "mcts": [{"branches": 8, "advise": False}],
}
UNTUNED = {
    "weighted-vote": {"branches": 64},
    "majority-vote": {"branches": 64},
    "swe-search": {},
    "rethink-mcts": {},
    "helix": {"level": "episode"},
    "bes": {},
}


def play(name, recipe, settings, tokens, seed, amount):
    """Return for each task its success, its tokens, and whether any branch succeeded."""
    task = TASKS[name]
    episodes = perstep.run(
        env=task.env,
        search=recipe,
        judge=name_of(task.judge),
        aggregate=task.aggregate,
        budget_tokens=tokens,
        seed=seed,
        tasks=amount,
        **settings,
    )
    if broken := [episode for episode in episodes if episode.status == "failed"]:
        raise RuntimeError(broken[0].reason)
    solved = {episode.group for episode in episodes if episode.success}
    chosen = [episode for episode in episodes if episode.meta["search"]["chosen"]]
    rows = np.array(
        [(bool(e.success), e.meta["search"]["tokens"], e.group in solved) for e in chosen]
    )
    success, spent, _ = rows.mean(0)
    print(f"{name}, {recipe} {settings}: {success:.1%} for {spent:.0f} tokens", file=sys.stderr)
    return rows


def play_or_lose(name, recipe, settings, tokens, seed, amount):
    """A strategy that can finish no episode within the budget loses every task."""
    try:
        return play(name, recipe, settings, tokens, seed, amount)
    except perstep.InputError as error:
        if "budget_tokens ran out" not in str(error):
            raise
        print(f"{name}, {recipe} {settings}: {error}", file=sys.stderr)
        return np.tile([0, tokens, 0], (amount, 1))


def play_all(pool, jobs, play=play):
    running = {key: pool.submit(play, *arguments) for key, arguments in jobs.items()}
    return {key: future.result() for key, future in running.items()}


def tune(pool):
    """Price the budgets, and find each strategy's best settings and the best of all."""
    plain = {"branches": BUDGET}
    jobs = {name: (name, BASELINE, plain, None, TUNING_SEED, n) for name, n in TUNING_TASKS.items()}
    budgets = {name: round(rows[:, 1].mean()) for name, rows in play_all(pool, jobs).items()}
    trials = [(recipe, settings) for recipe, tried in TRIALS.items() for settings in tried]
    jobs = {
        (number, name): (name, *trial, budgets[name], TUNING_SEED, amount)
        for number, trial in enumerate(trials)
        for name, amount in TUNING_TASKS.items()
    }
    found = play_all(pool, jobs)
    means = [np.mean([found[n, name][:, 0].mean() for name in TASKS]) for n in range(len(trials))]
    order = [trials[number] for number in np.argsort(means, stable=True)]
    return {"budgets": budgets, "settings": dict(order), "best": order[-1][0]}


def measure(pool, tuned):
    best, budgets = tuned["best"], tuned["budgets"]
    sides = {"search": (best, tuned["settings"][best]), "baseline": (BASELINE, {})}
    jobs = {
        (name, side): (name, *how, budgets[name], HELD_OUT_SEED, task.held_out)
        for name, task in TASKS.items()
        for side, how in sides.items()
    }
    found = play_all(pool, jobs)
    gains = {n: 100 * (found[n, "search"] - found[n, "baseline"])[:, 0] for n in TASKS}

    def described(name):
        gain, keys = gains[name], ("success", "tokens", "any_branch_succeeded")
        return {
            "tasks": len(gain),
            "budget": budgets[name],
            **{side: dict(zip(keys, found[name, side].mean(0), strict=True)) for side in sides},
            "gain_points": gain.mean(),
            "interval": interval(lambda drawn: gain[drawn].mean(), len(gain)),
        }

    draws = [
        resample(lambda drawn, gain=gain: gain[drawn].mean(), len(gain), seed=seed)
        for seed, gain in enumerate(gains.values())
    ]
    return {
        "gain_points": np.mean([gain.mean() for gain in gains.values()]),
        "interval": percentiles(np.mean(draws, axis=0)),
        "strategy": best,
        "settings": tuned["settings"][best],
    } | {name: described(name) for name in TASKS}


def sweep(pool, tuned, scales, most):
    """Return each strategy's budget, tokens and success. `branches` grows with the budget."""

    def scaled(settings, scale):
        return {k: max(1, round(v * scale)) if k == "branches" else v for k, v in settings.items()}

    strategies = {BASELINE: {}} | UNTUNED | tuned["settings"]
    jobs = {
        (name, recipe, tokens): (name, recipe, scaled(settings, scale), tokens, HELD_OUT_SEED, n)
        for name, task in TASKS.items()
        for recipe, settings in strategies.items()
        for scale in scales
        for tokens, n in [(round(scale * tuned["budgets"][name]), min(most, task.held_out))]
    }
    curves = {name: {recipe: [] for recipe in strategies} for name in TASKS}
    for (name, recipe, budget), rows in play_all(pool, jobs, play_or_lose).items():
        success, tokens, _ = rows.mean(0)
        curves[name][recipe].append({"budget": budget, "tokens": tokens, "success": success})
    return curves


def plot(curves, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure((3 + 4 * len(curves), 4), layout="constrained")
    [grid] = figure.subplots(1, len(curves), sharey=True, squeeze=False)
    for axes, (name, found) in zip(grid, curves.items(), strict=True):
        for recipe, points in found.items():
            tokens, success = ([point[key] for point in points] for key in ("tokens", "success"))
            style, height = ("k--o", 3) if recipe == BASELINE else ("-o", 2)
            axes.plot(tokens, success, style, ms=4, label=recipe, zorder=height)
        axes.set(title=name, xlabel="tokens spent on a task", ylim=(-0.02, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    grid[0].set_ylabel("success")
    lines = grid[0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--tune", action="store_true", help="tune first, and save the choices")
    parser.add_argument("--full", action="store_true", help="every strategy, at several budgets")
    parser.add_argument("--plot", default="search-budget.png", help="where --full draws")
    parser.add_argument("--scales", type=float, nargs="+", default=[0.5, 1, 2, 4], help="of --full")
    parser.add_argument("--tasks", type=int, default=200, help="the most of a kind, in --full")
    parser.add_argument("--workers", type=int, default=min(2, os.cpu_count()))
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(given.workers, get_context("spawn")) as pool:
        if given.tune:
            chosen = {"search_budget": tune(pool)}
            TUNED.write_text(json.dumps(json.loads(TUNED.read_text()) | chosen, indent=2) + "\n")
        tuned = json.loads(TUNED.read_text())["search_budget"]
        if given.full:
            plot(results := sweep(pool, tuned, given.scales, given.tasks), given.plot)
        else:
            results = measure(pool, tuned)
    if given.json:
        print(json.dumps(results, indent=2))
    elif not given.full:
        gain, (low, high) = results["gain_points"], results["interval"]
        print(f"{results['strategy']}: {gain:+.1f} points ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
