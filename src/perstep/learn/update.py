"""One update: play a batch of episodes, then pass them through the recipe's stages."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from perstep.engine.core import Engine
from perstep.episode import Episode
from perstep.evaluate.success import evaluate
from perstep.parts import Stage
from perstep.rollout.groups import Rollouts, counts, require_some
from perstep.rollout.tasks import Task


def update(
    number: int, tasks: Sequence[Task], rollouts: Rollouts, stages: Sequence[Stage], engine: Engine
) -> tuple[list[Episode], dict[str, Any]]:
    """Return the episodes as the last stage left them, and the update's row of metrics."""
    started, computed = perf_counter(), engine.computed
    played = episodes = rollouts.collect(tasks, rollouts.settings.samples, f"u{number}")
    require_some(played)
    sampled = perf_counter()
    result = evaluate(played)
    row = {"update": number, "success": result.success, "score": result.score} | counts(played)
    for stage in stages:
        episodes, metrics = stage(episodes)
        row |= metrics
    computed = engine.computed - computed
    return episodes, row | {
        "tokens": computed,
        "tokens_saved": 1 - computed / _tokens_unshared(played),
        "sample_seconds": sampled - started,
        "learn_seconds": perf_counter() - sampled,
    }


def _tokens_unshared(episodes: Sequence[Episode]) -> int:
    """Count the tokens of one sequence a step, computed once to sample and once to learn."""
    tokens = [step.tokens for episode in episodes for step in episode.steps if step.tokens]
    return max(1, 2 * sum(len(t.context) + len(t.action) for t in tokens))
