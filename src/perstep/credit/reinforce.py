"""REINFORCE++: advantages that are whitened over the whole batch."""

from typing import Literal

from perstep.core.arrays import Floats
from perstep.core.steps import token_count
from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction, Singleton, among_episodes, to_go, whitened
from perstep.credit.result import Credit
from perstep.credit.signals import column
from perstep.credit.tokens import TokenRows


def reinforce_pp(batch: Batch, *, gamma: Fraction = 1.0, whiten: bool = True) -> Credit:
    """A = the return from each token, discounted by the token and whitened. Groups play no part.

    REINFORCE++. verl's code cuts the return off at an observation; this does not.
    """
    tokens = TokenRows(batch, _token_counts(batch).tolist())
    returns = to_go(tokens.at_close(batch.reward), gamma, tokens.last)
    return Credit(batch, whitened(returns, tokens.agent) if whiten else returns, tokens=tokens)


def reinforce_pp_baseline(
    batch: Batch,
    *,
    episode_stats: Literal["episodes", "tokens"] = "episodes",
    singleton: Singleton = "zero",
) -> Floats:
    """A = R - the group's mean R, whitened over the batch.

    verl counts an episode once per token (episode_stats="tokens"), so that long episodes weigh
    more and move a group of equal returns away from 0.
    """
    centred = among_episodes(batch.score, batch, scale=False, singleton=singleton)
    counted = batch.once(batch.agent) if episode_stats == "episodes" else _token_counts(batch)
    return whitened(centred, batch.agent, counted)


def _token_counts(batch: Batch) -> Floats:
    """Return each step's tokens. A step of unknown length is one position."""
    return column(batch, lambda step: token_count(step) or 1)
