"""One update: play a batch of episodes, then pass them through the recipe's stages."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from perstep.engine.core import Engine
from perstep.episode import Episode
from perstep.evaluate.success import evaluate
from perstep.parts import Stage
from perstep.rollout.counting import require_some, unshared_tokens
from perstep.rollout.plan import Plan


def update(
    plan: Plan, stages: Sequence[Stage], engine: Engine
) -> tuple[list[Episode], dict[str, Any]]:
    """Return the episodes as the last stage left them, and the update's row of metrics.

    Success is that of all the episodes played from their start, whether or not they were kept.
    Counts are of all that was played, branches included.
    """
    started, computed, before = perf_counter(), engine.computed, plan.rollouts.spent.copy()
    episodes = plan.play()
    played = plan.played or episodes  # a stage may have played them by itself
    require_some(played)
    result, measured = evaluate(played), dict(plan.metrics)
    for stage in stages:
        episodes, metrics = stage(episodes)
        measured |= metrics
    spent = {key: total - before.get(key, 0) for key, total in plan.rollouts.spent.items()}
    unshared = spent.pop("tokens", 0) + unshared_tokens(episodes)  # to sample, and to learn
    sampling, computed = spent.pop("seconds", 0), engine.computed - computed
    row = {"update": plan.update, "success": result.success, "score": result.score}
    return episodes, row | spent | measured | {
        "tokens": computed,
        "tokens_saved": 1 - computed / max(1, unshared),
        "sample_seconds": sampling,
        "learn_seconds": perf_counter() - started - sampling,
    }
