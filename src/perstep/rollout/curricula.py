"""Rollout stages that fit the tasks to what the policy can do by now."""

import numpy as np

from perstep.core.episode import Episode, canonical
from perstep.core.grouping import groups, spread
from perstep.core.settings import Count, Share
from perstep.rollout.plan import Plan
from perstep.rollout.tasks import Task


def frontier(plan: Plan, *, revisit: Share = 0.5, remember: Count = 64) -> list[Episode]:
    """Spend a share of each batch on tasks whose returns differed when they were last played.

    They are drawn in proportion to the variance of those returns, which for wins and losses is
    p (1 - p): highest for a task that is half learned. Only the latest `remember` are kept.
    """
    known = {
        canonical(task[:2]): (task, weight) for task, weight in plan.memory.get("frontier", [])
    }
    fresh = {canonical([task.name, task.seed]) for task in plan.tasks}
    pool = [entry for key, entry in known.items() if key not in fresh]
    tasks = list(plan.tasks)
    if count := min(len(pool), int(revisit * len(tasks))):
        rng = np.random.default_rng([plan.rollouts.settings.seed, plan.update, plan.round, 1])
        weights = np.array([weight for _, weight in pool])
        drawn = rng.choice(len(pool), count, replace=False, p=weights / weights.sum())
        tasks[-count:] = [Task(*pool[index][0]) for index in drawn]
    plan.count("revisited", count)

    episodes = plan.play(tasks=tasks)
    played = {canonical([task.name, task.seed]): task for task in tasks}
    for group in groups(episodes):
        known.pop(key := canonical([group[0].task, group[0].seed]), None)
        if key in played and (variance := spread(group) ** 2):
            known[key] = list(played[key]), variance
    plan.memory["frontier"] = list(known.values())[-remember:]
    return episodes
