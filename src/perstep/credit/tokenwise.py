"""Estimators over a judge's scores of single tokens, which it leaves in `meta["by_token"]`."""

import numpy as np

from perstep.credit.batch import Batch, number
from perstep.credit.operations import Fraction, NonNegative, among_episodes, normalise, to_go
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import read_signal, signal_name
from perstep.credit.tokens import positions


def attrimem(
    batch: Batch, *, attribution_weight: NonNegative = 1.0, signal: str | None = None
) -> Credit:
    """A = z(R) + attribution_weight z(a token's part in the answer; the group's earlier tokens).

    Our reading of AttriMem. The last step is the answer, and has the first term alone.
    """
    name = signal_name(batch, signal, ("memory_attribution", "attribution"))
    batch, x, _, _ = read_signal(batch, name, 0.0)
    rows, x, tokens = positions(batch, x, name)
    wrote = ~batch.last[rows.step]
    local = wrote * normalise(x, batch.group[rows.step], wrote, scale=True)
    advantages = among_episodes(batch.score, batch)[rows.step] + attribution_weight * local
    return Credit(batch, advantages, batch.has_peer, tokens)


@without_outcomes
def token_returns(
    batch: Batch, *, gamma: Fraction = 1.0, use_std: bool = False, signal: str | None = None
) -> Credit:
    """A = the discounted sum of a judge's scores from a token on, less the group's at that place.

    No outcome is read.
    """
    name = signal_name(batch, signal, ("teacher_forcing",))
    batch, x, _, _ = read_signal(batch, name)
    rows, x, tokens = positions(batch, x, name)
    place = np.arange(len(x)) - np.flatnonzero(rows.opens)[rows.step]
    peers = number(zip(batch.same_turn[rows.step].tolist(), place.tolist(), strict=True))
    advantages = normalise(to_go(x, gamma, rows.last), peers, scale=use_std)
    return Credit(batch, advantages, batch.has_peer, tokens)
