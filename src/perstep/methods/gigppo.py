"""GiGPPO: a critic that knows its peers' returns."""

import numpy as np

from perstep.credit import (
    Batch,
    Credit,
    Fraction,
    StateKey,
    discount,
    read_signal,
    total,
    turn_credit,
    with_values,
)


def gigppo(
    batch: Batch,
    *,
    peer_weight: Fraction | None = None,
    gamma: Fraction = 0.95,
    lam: Fraction = 0.95,
    whiten: bool = True,
    value: str = "value",
    state_key: StateKey = None,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """GAE on V + peer_weight (the mean return of other episodes from this state - V).

    Our reading of GiGPPO, whose critic is given those returns as an input. Here they enter through
    one weight, by default that which best predicts the batch's returns.
    """
    batch, _, _, reward = read_signal(batch, signal, missing)
    batch, reward, values = with_values(batch, reward, value)
    state = batch.keyed(state_key).state
    own = batch.pool(zip(batch.episode.tolist(), state.tolist(), strict=True))
    returns, ones = discount(reward, gamma, batch), np.ones(len(batch))
    earned, visits = (total(x, state) - total(x, own) for x in (returns, ones))
    pull = (earned - visits * values) / np.maximum(visits, 1)
    if peer_weight is None:
        peer_weight = float(np.clip(pull @ (returns - values) / (pull @ pull or 1.0), 0, 1))
    return turn_credit(batch, reward, values + peer_weight * pull, gamma, lam, whiten)
