"""How well each method's advantages correlate with exact ones, at default settings."""

import argparse
import json
import logging
from functools import partial

import numpy as np
from learners import play, views
from long_tasks import KeyDoor, Lake

import perstep
from perstep.audit.exact import rules_of
from perstep.evaluate.bootstrap import interval
from perstep.rollout.tasks import Task

METHODS = {
    "graph": ("graph", {}),
    "grpo": ("grpo", {}),
    "gigpo": ("gigpo", {}),
    "graph, shared": ("graph", {"share": True}),
}
LAYOUTS, EPISODES = range(10), 320


class Ice(Lake):
    """The lake with Gymnasium's slipping: the intended move a third of the time."""

    chances = (1 / 3, 1 / 3, 1 / 3)


class Climb(Lake):
    """A lake that can only be crossed downwards or rightwards, so no episode returns to a state."""

    def moved(self, place, action, walls=()):
        wanted = {"left": "down", "up": "right"}.get(action, action)
        after = super().moved(place, wanted, walls)
        other = "down" if wanted == "right" else "right"
        return super().moved(place, other, walls) if after == place else after


# A task, the episodes in a group, and how often the policy takes the best action on purpose.
CASES = {
    "lake, random policy, groups of 16": (Lake, 16, 0.0),
    "lake, groups of 4": (Lake, 4, 0.3),
    "lake, groups of 8": (Lake, 8, 0.3),
    "lake, groups of 16": (Lake, 16, 0.3),
    "ice, groups of 8": (Ice, 8, 0.5),
    "one-way lake, groups of 8": (Climb, 8, 0.3),
    "key_door (no chance), groups of 8": (KeyDoor, 8, 0.2),
}


def correlations(task, size, skill, layout):
    """Return each method's correlation with the exact advantages, on one layout."""
    env, rng = task(layout), np.random.default_rng(layout)
    rules, moves = rules_of(env, Task("", 0)), len(env.actions)
    soon = rules.solve(None, env.horizon)[0].mean(0).reshape(-1, moves)
    policy = skill * np.eye(moves)[soon.argmax(1)] + (1 - skill) / moves
    row_of = dict(zip(views(rules)[0], policy, strict=True))

    def choose(observation):
        return env.actions[rng.choice(moves, p=row_of[observation])]

    log = [play(env, choose, *divmod(number, size)) for number in range(EPISODES)]
    exact = rules.advantages(log, policy.ravel(), env.horizon)
    credited = [perstep.assign_credit(log, name, **settings) for name, settings in METHODS.values()]
    rows = [[step.advantage for episode in found for step in episode.steps] for found in credited]
    with np.errstate(invalid="ignore"):  # with no success there is no credit, and that counts as 0
        return np.nan_to_num(np.corrcoef(exact, rows)[0, 1:])


def summary(found):
    def ratio(layouts):
        graph, grpo, gigpo, _ = found[layouts].mean(0)
        return graph / max(grpo, gigpo)

    means = dict(zip(METHODS, found.mean(0), strict=True))
    return means | {"ratio": ratio(slice(None)), "interval": interval(ratio, len(found))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json = parser.parse_args().json
    logging.getLogger("perstep").setLevel(logging.ERROR)
    results = {
        name: summary(np.array(list(map(partial(correlations, *case), LAYOUTS))))
        for name, case in CASES.items()
    }
    if as_json:
        print(json.dumps(results))
        return
    for name, result in results.items():
        cells = ", ".join(f"{method} {result[method]:.2f}" for method in METHODS)
        print(
            f"{name}: {cells}; {result['ratio']:.2f}x",
            "({:.2f} to {:.2f})".format(*result["interval"]),
        )


if __name__ == "__main__":
    main()
