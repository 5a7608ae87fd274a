"""Time rollouts on two Ray workers beside one, with a scripted policy and a busy environment.

It starts perstep's private cluster, which keeps to loopback. Starting the workers is not timed.
"""

import argparse
import json
import statistics
import time
from contextlib import ExitStack, nullcontext

from perstep.api.distributed import _remote
from perstep.cluster.connection import connected
from perstep.cluster.pool import Pool
from perstep.core.episode import Step
from perstep.core.settings import Compute, RunSettings
from perstep.rollout.groups import Rollouts
from perstep.rollout.remote import RolloutWorker
from perstep.rollout.tasks import Tasks

SAMPLES, STEPS, REPEATS = 4, 8, 3
BATCHES = {"": (16, 200_000), "_short": (8, 50_000)}  # tasks, and multiplications a step


class Busy:
    """Each step is arithmetic in Python: 10 to 20 ms for every 50,000 multiplications."""

    def reset(self, *, seed, options):
        self.state, self.left, self.work = seed, STEPS, options["task"]
        return "start", {}

    def step(self, action):
        for _ in range(self.work):
            self.state = (self.state * 48271 + 1) % 2147483647
        self.left -= 1
        return str(self.state), 0.0, not self.left, False, {}


class Scripted:
    def conversation(self, seed, past=()):
        async def act(messages, tools, choices):
            return Step(action={"role": "assistant", "content": "go"})

        return nullcontext(act)


def plain():
    return Rollouts(Scripted(), Busy, "busy", RunSettings())


def player():
    rollouts = plain()
    return RolloutWorker(lambda _: rollouts, lambda: 0)


def timed(rollouts):
    batch(rollouts, 2, 1)
    return {name: batch(rollouts, *size) for name, size in BATCHES.items()}


def batch(rollouts, count, work):
    """Return the median seconds of a batch, and what its episodes saw."""
    tasks = [task._replace(data=work) for task in Tasks(0).training(1, count)]
    seconds = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        episodes = rollouts.collect(tasks, SAMPLES, "timed")
        seconds.append(time.perf_counter() - started)
    assert [len(episode.steps) for episode in episodes] == [STEPS] * count * SAMPLES
    return statistics.median(seconds), [episode.steps[-1].observation for episode in episodes]


def on_workers(count):
    with ExitStack() as stack:
        stack.callback((pool := Pool("rollout", player, count, num_cpus=1)).close)
        return timed(_remote(plain(), lambda: None, pool.each))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object")
    given = parser.parse_args()
    found = [timed(plain())]
    with connected(Compute(rollout_workers=2)):
        found += [on_workers(1), on_workers(2)]
    report = {}
    for name in BATCHES:
        (here, one, two), seen = zip(*(own[name] for own in found), strict=True)
        assert seen[0] == seen[1] == seen[2]
        report |= {f"two_workers{name}": one / two, f"two_workers_vs_no_ray{name}": here / two}
        report[f"seconds{name}"] = [here, one, two]
    print(json.dumps(report, indent=None if given.json else 2))


if __name__ == "__main__":
    main()
