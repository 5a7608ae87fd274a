"""SPARK: a critic's verdicts as the only reward."""

from perstep.core import signal as signal_of
from perstep.credit import Batch, Rewards, as_return, column, highest, read_signal, without_outcomes


@without_outcomes
def spark(batch: Batch, *, signal: str = "critique") -> Rewards:
    """R is 0 if `outline` faults a step, and else (1 + the lowest verdict) / 2.

    Our reading of SPARK. No outcome is read, so the form is all that keeps a policy from padding
    its answer with what the judge likes.
    """
    batch, x, _, _ = read_signal(batch, signal)
    faulted = column(batch, lambda step: (signal_of(step, "outline") or 0) < 0)
    worth = (1 - highest(faulted, batch.episode)) * (1 - highest(-x, batch.episode)) / 2
    return as_return(batch, worth)
