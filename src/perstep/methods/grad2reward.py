"""Grad2Reward: a judge's verdict, attributed to tokens."""

import numpy as np

from perstep import Episode
from perstep.core import rating
from perstep.credit import (
    Batch,
    Credit,
    Fraction,
    NonNegative,
    PoolName,
    complete,
    named_pool,
    normalise,
    positions,
    read_signal,
    signal_name,
    softmax,
    to_go,
    without_outcomes,
)


@without_outcomes
def grad2reward(
    batch: Batch,
    *,
    sharpness: NonNegative = 1.0,
    gamma: Fraction = 1.0,
    pool: PoolName = "group",
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """r_i = R softmax(sharpness x)_i over the episode's tokens; A = z(the discounted sum of r).

    Our reading of Grad2Reward. R is the return, or with no outcome the judge's own verdict. Unless
    every step has its tokens' attributions, each step is one position.
    """
    batch, usual = batch.whole(), ("verdict_attribution", "attribution")
    name = signal_name(batch, signal, usual)
    batch, x, _, _ = read_signal(batch, name, missing)
    worth = batch.spread(_worth(episode, signal or usual[0]) for episode in batch.episodes)
    batch, both = complete(batch, np.stack([x, worth], 1), "both an outcome and a judge's verdict")
    rows, x, tokens = positions(batch, both[:, 0], name)
    reward = both[rows.step, 1] * softmax(sharpness * x, batch.episode[rows.step])
    peers = named_pool(batch, pool)
    returns = to_go(reward, gamma, rows.last)
    advantages = normalise(returns, peers[rows.step], batch.own[rows.step], scale=use_std)
    meta = {"shaped_reward": np.bincount(rows.step, reward).astype(np.float64)}
    return Credit(batch, advantages, batch.visitors(peers) > 1, tokens, meta)


def _worth(episode: Episode, judges: str) -> float:
    worth = rating(episode, judges) if episode.score is None else episode.score
    return np.nan if worth is None else worth
