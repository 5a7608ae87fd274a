"""COACH: a person's feedback as the advantage."""

from perstep.credit import Batch, Credit, Fraction, discount, read_signal, without_outcomes


@without_outcomes
def coach(
    batch: Batch, *, lam: Fraction = 0.0, signal: str | None = None, missing: float | None = 0.0
) -> Credit:
    """A_t = f_t + lam A_(t+1): a person's feedback f is the advantage, and silence is 0.

    COACH. `lam` is the trace that passes late feedback to earlier steps.
    """
    batch, x, _, _ = read_signal(batch, signal, missing, usual=("human", "label"))
    return Credit(batch, discount(x, lam, batch))
