"""Writing an estimator's advantages into episodes, and reporting what it had to go on."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from perstep.core.arrays import Flags, Floats
from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError, log
from perstep.core.protocols import Metrics
from perstep.core.steps import token_count
from perstep.credit.batch import Batch, is_scored
from perstep.credit.result import Credit, needs_outcome

FEW = 0.05  # a share of compared steps below this is worth a warning
LARGEST = 1e100  # beyond this, the sums of squares in a deviation could overflow
# What estimators leave in a step's meta:
WRITTEN = ("token_advantages", "clip_scale", "value_target", "shaped_reward", "warm_up")
_ADVICE = {
    "group": "the others have no peer to be compared with, such as a sibling in a tree.",
    "state": "states do not recur, so credit falls back to the group baseline. "
    "A coarser 'state' or 'state_key' would let steps meet.",
}


def assign(
    episodes: Sequence[Episode],
    estimator: Callable[[Batch], Any],
    compares: Literal["group", "state"] = "group",
) -> tuple[list[Episode], Metrics]:
    """Return copies of the episodes with an advantage on each step, or None where it has none.

    `compares` is the pool to report on, unless the estimator returns a `Credit`, which says.
    """
    by_outcome = needs_outcome(estimator)
    copies = [e.model_copy(update={"steps": list(map(_cleared, e.steps))}) for e in episodes]
    batch = Batch(copies, needs_outcome=by_outcome)
    credit = _run(estimator, batch, compares)
    _write(credit)
    no_signal = len(batch.episodes) - len(credit.batch.episodes)
    metrics: Metrics = {"unscored": no_signal + sum(not is_scored(e, by_outcome) for e in episodes)}
    if by_outcome:
        warn_of_outcomes(episodes)
    if credit.compared is not None:
        metrics |= _comparisons(credit.batch, credit.compared, compares)
    return copies, metrics


def _cleared(step: Step) -> Step:
    """Return a copy of a step, without what an earlier estimator wrote."""
    copy = step.model_copy(update={"advantage": None})
    if step.advantage is not None:
        copy.meta = {key: value for key, value in step.meta.items() if key not in WRITTEN}
    if step.tokens and step.tokens.advantages:
        copy.tokens = step.tokens.model_copy(update={"advantages": None})
    return copy


def _run(estimator: Callable[[Batch], Any], batch: Batch, compares: str) -> Credit:
    if np.abs(batch.reward).max(initial=0) > LARGEST:
        raise InputError(f"a reward or outcome is larger than {LARGEST:g}: scale them down")
    result = estimator(batch) if len(batch) else []
    if result is None:
        raise InputError("the estimator returned nothing: it must return one number a step")
    if not isinstance(result, Credit):
        pool = (batch.rekeyed or batch).state if compares == "state" else batch.group
        result = Credit(batch, np.asarray(result, dtype=np.float64), batch.visitors(pool) > 1)
    rows, unit = (result.tokens.step, "tokens") if result.tokens else (result.batch, "steps")
    if (shape := np.shape(result.advantages)) != (len(rows),):
        raise InputError(f"the estimator gave shape {shape} for {len(rows)} {unit}")
    if not np.isfinite(result.advantages).all():
        raise InputError("the estimator gave an advantage that is not a finite number")
    return result


def _write(credit: Credit) -> None:
    steps, tokens = credit.batch.steps, credit.tokens
    advantages = np.asarray(credit.advantages) + 0.0  # turns -0.0 into 0.0
    firsts = (advantages[tokens.opens] if tokens else advantages).tolist()
    pieces = np.split(advantages, np.flatnonzero(tokens.opens)[1:]) if tokens else []
    for row in np.flatnonzero(credit.batch.own).tolist():
        step = steps[row]
        step.advantage = firsts[row]
        if credit.meta:
            step.meta = step.meta | {key: float(x[row]) for key, x in credit.meta.items()}
        if tokens:
            _write_tokens(step, pieces[row])


def _write_tokens(step: Step, advantages: Floats) -> None:
    if step.tokens and step.tokens.action:
        step.tokens = step.tokens.model_copy(update={"advantages": advantages.tolist()})
    elif token_count(step) or len(advantages) > 1:
        step.meta = step.meta | {"token_advantages": advantages.tolist()}


def _comparisons(batch: Batch, compared: Flags, compares: str) -> Metrics:
    alone = ~batch.has_peer[batch.own]
    share = float(compared[batch.own].mean()) if len(batch) else 0.0
    later = compared[batch.own & ~batch.first]  # first steps meet whether or not any others do
    if len(batch) and alone.mean() > 1 - FEW and share < FEW:
        log.warning(
            "Only %.0f%% of steps had a comparison: nearly every episode is alone in its group. "
            "Credit needs several episodes with the same 'group' or 'task'.",
            100 * share,
        )
    elif len(later) and later.mean() < FEW:
        message = "Only %.0f%% of steps after the first had a comparison: " + _ADVICE[compares]
        log.warning(message, 100 * later.mean())
    return {"compared": share, "alone": len(set(batch.episode[batch.own][alone].tolist()))}


def warn_of_outcomes(episodes: Sequence[Episode]) -> None:
    """Warn of the episodes that ended without an outcome."""
    if unknown := sum(e.outcome is None and e.status in ("done", "truncated") for e in episodes):
        log.warning(
            "%d episodes have no outcome, and so get no advantages. "
            "Where step rewards are the whole score, give an outcome of 0.",
            unknown,
        )
