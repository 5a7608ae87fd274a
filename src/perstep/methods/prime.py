"""PRIME: process rewards from an implicit reward model."""

from functools import partial

from perstep.credit import Batch, Credit, Fraction, discount, mean, normalise, read_signal, whitened


def prime(
    batch: Batch,
    *,
    process_gamma: Fraction = 1.0,
    outcome_gamma: Fraction = 1.0,
    whiten: bool = True,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = the sum to go of loo(x; the episodes' means of x), plus that of loo(outcome), whitened.

    PRIME, with a step in place of a token. loo subtracts the others' mean.
    """
    batch, x, outcome, _ = read_signal(batch, signal, missing, usual=("step_score",))
    loo = partial(normalise, pool=batch.group, counted=batch.once(batch.group), leave_one_out=True)
    process = loo(x, against=mean(x, batch.pool(batch.episode.tolist())))
    final = batch.last * loo(outcome)
    returns = discount(process, process_gamma, batch) + discount(final, outcome_gamma, batch)
    return Credit(batch, whitened(returns, batch.agent) if whiten else returns, batch.has_peer)
