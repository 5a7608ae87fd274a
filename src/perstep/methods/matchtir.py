"""MatchTIR: credit from the rewards that tool calls earn by matching those of a reference."""

from perstep.credit import (
    Batch,
    Credit,
    Fraction,
    NonNegative,
    Singleton,
    among_episodes,
    discount,
    normalise,
    read_signal,
    total,
)


def matchtir(
    batch: Batch,
    *,
    gamma: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    singleton: Singleton = "zero",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """A = (z(R; the group) + z(the discounted return; the group's steps at this turn)) / 2.

    MatchTIR. The judge `call_match` gives the signal, which is added to the rewards.
    """
    batch, _, _, reward = read_signal(batch.whole(), signal, missing, usual=("call_match",))
    episode_term = among_episodes(total(reward, batch.episode), batch, eps=eps, singleton=singleton)
    returns = discount(reward, gamma, batch)
    step_term = normalise(
        returns, batch.same_turn, batch.own, scale=True, eps=eps, singleton=singleton
    )
    advantages = (episode_term + step_term) / 2
    return Credit(batch, advantages, batch.has_peer, meta={"shaped_reward": reward})
