"""Whether time and memory grow faster than the tree, and whether a long run's memory grows at all.

Each case has a process of its own. Memory is its peak above that of a warm-up on almost nothing.
"""

import argparse
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from update_speed import SAMPLES, Workload, time_perstep

import perstep

from processes import apart, peak_gb

BASE = Workload(tasks=1, prompt=100, turns=4, action=8, observation=12)
CASES = {"episodes": replace(BASE, tasks=10), "turns": replace(BASE, turns=40)}
UPDATES = 200


def one_update(work):
    time_perstep(replace(BASE, prompt=8, turns=1, action=2), 0, False)
    idle = peak_gb()
    timings = time_perstep(work, 15, False)
    own = work.context(work.turns - 1) + work.action - work.prompt
    return {
        "tree": work.prompt + work.tasks * SAMPLES * own,
        "seconds": statistics.median(map(sum, timings)),
        "gb": peak_gb() - idle,
    }


def long_run(updates):
    """Return the median resident size in each quarter of a whole run."""
    from perstep.envs.frozen_lake import FrozenLake

    sizes = []

    class Watched(FrozenLake):
        def reset(self, **given):
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)
            return super().reset(**given)

    with tempfile.TemporaryDirectory() as out:
        perstep.train(env=Watched, out=f"{out}/run", updates=updates, tasks=2, eval_episodes=8)
    quarter = len(sizes) // 4
    return [statistics.median(sizes[n * quarter : (n + 1) * quarter]) for n in range(4)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object")
    given = parser.parse_args()
    base, report = apart(one_update, BASE), {}
    details = {name: apart(one_update, work) for name, work in CASES.items()}
    for name, case in details.items():
        tree, seconds, gb = (case[key] / base[key] for key in ("tree", "seconds", "gb"))
        report |= {f"{name}_time_over_tree": seconds / tree, f"{name}_memory_over_tree": gb / tree}
    quarters = apart(long_run, UPDATES)
    report["memory_growth"] = quarters[3] / quarters[1] - 1
    report["details"] = {"base": base, **details, "megabytes_by_quarter": quarters}
    print(json.dumps(report, indent=None if given.json else 2))


if __name__ == "__main__":
    main()
