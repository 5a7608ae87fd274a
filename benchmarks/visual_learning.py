"""Whether an agent learns from what it sees, and a diffusion model from its previews.

Each figure is the mean gain in return on held-out tasks, over its standard error. A task is played
before and after training with the same random draws. Settings were chosen on seed 100.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import perstep
from perstep.core import media
from perstep.trainer.run_folder import RunFolder

SIGNPOSTS = f"{Path(__file__).parent.parent}/examples/signposts.py:Signposts"
RUNS = {  # the longest first
    "agent": {"env": SIGNPOSTS},
    "diffusion": {"env": "diffusion", "method": "dense-grpo"},
    "final_only": {"env": "diffusion", "method": "flow-grpo"},
    "blank": {"env": {"name": SIGNPOSTS, "blank": True}},
}


def train(name, seed, folder):
    """Return the held-out episodes before and after, and the mean return of each update."""
    torch.set_num_threads(1)
    out = folder / f"{name}-{seed}"
    summary = perstep.train(**RUNS[name], seed=seed, out=out, resume=True, dtype="float32")
    run = RunFolder(out)
    before, after = (perstep.read(run.held_out(n)) for n in (0, summary.updates))
    return before, after, [row["score"] for row in run.rows()]


def returns(episodes):
    return np.array([episode.score for episode in episodes], float)


def gain(before, after):
    """Pair the episodes by task."""
    assert [episode.task for episode in before] == [episode.task for episode in after]
    gains = returns(after) - returns(before)
    error = stats.sem(gains)
    half = stats.t.ppf(0.975, len(gains) - 1) * error
    return {
        "before": returns(before).mean(),
        "after": returns(after).mean(),
        "success": [np.mean([e.success for e in side]) for side in (before, after)],
        "gain_interval": [gains.mean() - half, gains.mean() + half],
        "z": gains.mean() / error if error else 0.0,
        "tasks": len(gains),
    }


def plot(results, seeds, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), dpi=100, layout="constrained")
    axes = figure.subplot_mosaic("ab;cc", height_ratios=[3, 2])
    panels = {
        "a": ("SmolVLM on signposts", {"agent": "with the image", "blank": "a blank image"}),
        "b": ("DDPM's redness", {"diffusion": "step credit", "final_only": "final only"}),
    }
    for key, (title, names) in panels.items():
        for colour, (name, label) in enumerate(names.items()):
            for seed in seeds:
                curve, told = results[name, seed][2], label if seed == seeds[0] else None
                axes[key].plot(range(1, len(curve) + 1), curve, f"C{colour}", label=told)
        axes[key].set(title=title, xlabel="update", ylabel="mean return in training")
        axes[key].spines[["top", "right"]].set_visible(False)
        axes[key].legend(frameon=False)
    rows = [*results["diffusion", seeds[0]][:2], results["final_only", seeds[0]][1]]
    finals = ([next(media.images_in(e.steps[-1].action)) for e in row[:14]] for row in rows)
    axes["c"].imshow(np.vstack([np.hstack(list(map(media.opened, row))) for row in finals]))
    axes["c"].set(xticks=[], title="Held-out pictures")
    axes["c"].set_yticks([16, 48, 80], ["before", "step credit", "final only"])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--full", action="store_true", help="two seeds, and a plot")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which go on from there")
    parser.add_argument("--plot", type=Path, default=Path("visual-learning.png"))
    options = parser.parse_args()
    seeds = range(2 if options.full else 1)
    pool = ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, pool:
        folder = options.keep or Path(scratch)
        jobs = {(n, seed): pool.submit(train, n, seed, folder) for n in RUNS for seed in seeds}
        results = {key: job.result() for key, job in jobs.items()}
    gains = {name: [gain(*results[name, seed][:2]) for seed in seeds] for name in RUNS}
    gains["step_over_final"] = [
        gain(results["final_only", seed][1], results["diffusion", seed][1]) for seed in seeds
    ]
    if options.full:
        plot(results, seeds, options.plot)
    lowest = {f"{name}_z": min(found["z"] for found in own) for name, own in gains.items()}
    json.dump(lowest | {"by_seed": gains}, sys.stdout, indent=None if options.json else 2)
    print()


if __name__ == "__main__":
    main()
