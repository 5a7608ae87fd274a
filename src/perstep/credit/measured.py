"""Estimators over what a judge measured: progress, faults, and attributions to tokens."""

import numpy as np

from perstep.core import steps
from perstep.core.episode import Episode, Step
from perstep.credit.batch import Batch
from perstep.credit.operations import (
    Fraction,
    NonNegative,
    among_episodes,
    normalise,
    softmax,
    to_go,
)
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import column, complete, read_signal, signal_name
from perstep.credit.tokens import positions
from perstep.credit.turns import PoolName, named_pool


def pav(
    batch: Batch, *, alpha: float = 1.0, signal: str | None = None, missing: float | None = None
) -> Credit:
    """A = R - the group's mean R + alpha x, where x is the step's progress under a prover.

    Our reading of PAV, with the return standing for the policy's own Q.
    """
    batch, x, _, _ = read_signal(batch, signal, missing, usual=("prover",))
    episode_term = among_episodes(batch.score, batch, scale=False)
    return Credit(batch, episode_term + alpha * x, batch.has_peer)


def penalised(batch: Batch, *, alpha: float = 1.0, signal: str = "formal") -> Credit:
    """A = R - the group's mean R + alpha x, for a judge whose silence is no objection."""

    def read(step: Step) -> float | None:
        return None if steps.is_missing(step, signal) else steps.signal(step, signal) or 0.0

    batch, x = complete(batch, column(batch, read), f"a verdict from {signal!r} on some step")
    episode_term = among_episodes(batch.score, batch, scale=False)
    return Credit(batch, episode_term + alpha * x, batch.has_peer)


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
    worth = steps.rating(episode, judges) if episode.score is None else episode.score
    return np.nan if worth is None else worth
