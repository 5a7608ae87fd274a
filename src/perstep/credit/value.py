"""Estimators that subtract a value, from a critic or from rollouts. Groups play no part."""

import numpy as np

from perstep.core.arrays import Floats
from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction, discount, gae, to_go, whitened
from perstep.credit.result import Credit
from perstep.credit.signals import complete, read_signal, signal_name, token_values, values_before
from perstep.credit.tokens import TokenRows, positions


def gae_turn(
    batch: Batch,
    *,
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    whiten: bool = True,
    value: str = "value",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A_t = delta_t + gamma lam A_(t+1), with delta_t = r_t + gamma V_(t+1) - V_t over steps.

    Schulman et al. 2016, GAE. The critic's target, A + V before whitening, is kept in
    `meta["value_target"]`.
    """
    batch, _, _, reward = read_signal(batch, signal, missing)
    return turn_advantages(batch, reward, value, gamma, lam, whiten)


def turn_advantages(
    batch: Batch, reward: Floats, value: str, gamma: float, lam: float, whiten: bool
) -> Credit:
    """Run GAE on these rewards, over the episodes that have values."""
    return turn_credit(*with_values(batch, reward, value), gamma, lam, whiten)


def with_values(batch: Batch, reward: Floats, value: str) -> tuple[Batch, Floats, Floats]:
    """Return the episodes that have values, their rows of `reward`, and the values."""
    columns = np.stack([reward, values_before(batch, value)], axis=1)
    batch, columns = complete(batch, columns, f"the value {value!r} before some step")
    return batch, columns[:, 0], columns[:, 1]


def turn_credit(
    batch: Batch, reward: Floats, values: Floats, gamma: float, lam: float, whiten: bool
) -> Credit:
    """Run GAE over steps, and keep the critic's targets."""
    advantages = gae(reward, values, batch.last, gamma, lam)
    meta = {"value_target": advantages + values}
    return Credit(batch, whitened(advantages, batch.agent) if whiten else advantages, meta=meta)


def gae_token(
    batch: Batch,
    *,
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    whiten: bool = True,
    value: str = "value",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """GAE over the policy's tokens, with each step's reward on its last token.

    A `signal` that comes by token is paid by token.
    """
    batch = _with_token_values(batch, value)
    batch, x, _, reward = read_signal(batch, name := signal_name(batch, signal), missing)
    tokens, values = _tokens(batch, value)
    _, own, are_tokens = positions(batch, x, name)
    paid = tokens.at_close(reward - x) + own if are_tokens else tokens.at_close(reward)
    advantages = gae(paid, values, tokens.last, gamma, lam)
    return _token_credit(batch, tokens, advantages, whiten)


def bilevel_gae(
    batch: Batch,
    *,
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    turn_gamma: Fraction = 0.95,
    whiten: bool = True,
    value: str = "value",
) -> Credit:
    """GAE across steps, on the values U of their last tokens; then inside each, on reward A + U.

    RAGEN. Their code merges a step of zero reward into the next; this does not.
    """
    batch = _with_token_values(batch, value)
    tokens, values = _tokens(batch, value)
    closing = values[tokens.closes]
    targets = gae(batch.reward, closing, batch.last, turn_gamma, lam) + closing
    advantages = gae(tokens.at_close(targets), values, tokens.closes, gamma, lam)
    return _token_credit(batch, tokens, advantages, whiten)


def vineppo(batch: Batch, *, value: str = "value") -> Credit:
    """A_t = r_t + V_(t+1) - V_t, where V is the mean return of fresh rollouts from before a step.

    VinePPO. Past an episode's last known value, V is its own return.
    """
    values = values_before(batch, value)
    past_the_last = to_go(np.isfinite(values) * 1.0, 1.0, batch.last) == 0
    values = np.where(past_the_last & ~batch.first, discount(batch.reward, 1.0, batch), values)
    batch, values = complete(batch, values, f"the value {value!r} before some step")
    return Credit(batch, gae(batch.reward, values, batch.last, gamma=1.0, lam=0.0))


def _with_token_values(batch: Batch, value: str) -> Batch:
    has = np.array([token_values(step, value) is not None for step in batch.steps], dtype=np.bool_)
    return batch.where(has, "a value for each token, as meta['values'], on some step")


def _tokens(batch: Batch, value: str) -> tuple[TokenRows, Floats]:
    listed = [token_values(step, value) or [] for step in batch.steps]
    values = np.array([number for row in listed for number in row], dtype=np.float64)
    return TokenRows(batch, map(len, listed)), values


def _token_credit(batch: Batch, tokens: TokenRows, advantages: Floats, whiten: bool) -> Credit:
    scaled = whitened(advantages, tokens.agent) if whiten else advantages
    return Credit(batch, scaled, tokens=tokens)
