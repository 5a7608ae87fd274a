"""An update's row of metrics, and warnings of what it could not learn from."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.grouping import groups, spread
from perstep.core.protocols import Metrics
from perstep.engine.core import Engine
from perstep.evaluate.success import evaluate
from perstep.rollout.plan import Plan
from perstep.rollout.statistics import unshared_tokens

FAINT = 1e-6  # the loss does not scale up advantages that are smaller
MOSTLY = 0.75
WIDE_GAP = 0.1  # rounding in bfloat16 gives a fifth of this


class RolloutReport:
    """Measures one update of a run in an environment. Make it before the plan is played."""

    def __init__(self, plan: Plan, engine: Engine) -> None:
        self._plan, self._engine, self._started = plan, engine, perf_counter()
        self._computed, self._spent = engine.computed, plan.rollouts.spent.copy()
        self._version = engine.version

    def row(self, played: Sequence[Episode], data: Data, measured: Metrics) -> dict[str, Any]:
        """Return the row, given the data as the last stage left it, and what the stages measured.

        Success is that of all the episodes `played` from their start, whether or not they were
        kept. Counts are of all that was played, branches included.
        """
        plan, result = self._plan, evaluate(played)
        measured = plan.metrics | measured
        if "unscored" in measured:  # some stage gave credit
            _warn_if_idle(plan.update, played, data.episodes)
            measured |= _flat_groups(played, data.episodes)
        if staleness := _staleness(played, self._version):
            measured["staleness"] = staleness
        elif measured.get("logprob_gap", 0) > WIDE_GAP:
            log.warning(
                "The sampler's log-probs are %.2f from the learner's. Check that it has the same "
                "model and temperature, or set tis_level=token.",
                measured["logprob_gap"],
            )
        spent = {key: total - self._spent.get(key, 0) for key, total in plan.rollouts.spent.items()}
        unshared = spent.pop("tokens", 0) + unshared_tokens(data.episodes)  # to sample and to learn
        sampling = spent.pop("seconds", 0)
        computed = self._engine.computed - self._computed + int(spent.pop("computed", 0))
        cost = {
            "tokens": computed,
            "tokens_saved": 1 - computed / unshared if unshared else 0.0,
            "sample_seconds": sampling,
            "learn_seconds": perf_counter() - self._started - sampling,
        }
        row = {"update": plan.update, "success": result.success, "score": result.score}
        row |= {f"rewards/{name}": mean for name, mean in result.rewards.items()}
        return row | spent | measured | cost


def _staleness(played: Sequence[Episode], version: int) -> int:
    """Return by how many versions the oldest step is behind the weights that are to learn."""
    versions = (step.tokens.version for e in played for step in e.own_steps if step.tokens)
    return max((version - v for v in versions if v is not None), default=0)


def _flat_groups(played: Sequence[Episode], credited: Sequence[Episode]) -> Metrics:
    """Count the groups whose returns are equal and which got no credit, and warn if most fail."""
    useful = {e.group for e in credited if any(step.advantage for step in e.own_steps)}
    every = groups(played)
    flat = [group for group in every if not spread(group) and group[0].group not in useful]
    unsolved = sum(not any(episode.success for episode in group) for group in flat)
    if len(every) > len(flat) and unsolved >= MOSTLY * len(every):
        log.warning(
            "In %d of %d groups every episode failed with the same return, which teaches nothing. "
            "If that lasts, raise samples or the temperature, or start from demonstrations.",
            unsolved,
            len(every),
        )
    return {"groups": len(every), "flat_groups": len(flat)}


def _warn_if_idle(number: int, played: Sequence[Episode], credited: Sequence[Episode]) -> None:
    """Say why an update taught nothing."""
    learned = [step for episode in credited for step in episode.own_steps if step.train]
    by_token = (a for step in learned if step.tokens for a in step.tokens.advantages or ())
    largest = max(map(abs, [0.0, *(step.advantage or 0.0 for step in learned), *by_token]))
    if largest >= FAINT:
        return
    if largest:
        cause = "advantages are below 1e-6, so scale the rewards up"
    elif all(episode.success for episode in played):
        cause = "every episode succeeded. If that lasts, the task is solved"
    elif not any(map(spread, groups(played))):
        cause = "no task's episodes differ in return. If that lasts, raise samples or ease the task"
    elif not learned:
        cause = "the method's filters left no step"
    else:
        cause = "returns differ, but the method found nothing to credit; see what it reads"
    log.warning("Update %d learned nothing from rewards: " + cause + ".", number)  # once a cause
