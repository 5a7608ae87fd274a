"""MAPO: advantages that mix the turn and the batch."""

from perstep.credit import Batch, Credit, Fraction, discount, normalise, read_signal


def mapo(
    batch: Batch,
    *,
    alpha: Fraction = 0.5,
    gamma: Fraction = 1.0,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = alpha z(return; the group's steps at this turn) + (1 - alpha) z(reward; the batch).

    Our reading of MAPO.
    """
    batch, _, _, reward = read_signal(batch, signal, missing)
    by_turn = normalise(discount(reward, gamma, batch), batch.same_turn, scale=True)
    by_batch = normalise(reward, batch.agent, scale=True)
    return Credit(batch, alpha * by_turn + (1 - alpha) * by_batch, batch.has_peer)
