"""iStar: implicit step rewards beside the outcome."""

from functools import partial
from typing import Literal

from perstep.credit import Batch, Credit, Singleton, normalise, read_signal


def istar(
    batch: Batch,
    *,
    base: Literal["rloo", "grpo", "dr-grpo"] = "rloo",
    step_weight: float = 1.0,
    step_pool: Literal["all", "first"] = "all",
    singleton: Singleton = "zero",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = N(outcome; the group) + step_weight N(x; the group's steps), N being that of `base`.

    iStar, first called OPRL. Their step baseline holds one step of each episode
    (step_pool="first").
    """
    batch, x, outcome, _ = read_signal(batch, signal, missing, usual=("step_score",))
    compare = partial(
        normalise,
        pool=batch.group,
        scale=base == "grpo",
        leave_one_out=base == "rloo",
        singleton=singleton,
    )
    once = batch.once(batch.group)
    step_term = compare(x, counted=once if step_pool == "first" else None)
    return Credit(batch, compare(outcome, counted=once) + step_weight * step_term, batch.has_peer)
