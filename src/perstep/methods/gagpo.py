"""GAGPO: generalised advantage estimation on the mean returns from a group's states."""

from perstep.credit import Batch, Credit, Fraction, StateKey, discount, gae, mean, normalise


def gagpo(
    batch: Batch,
    *,
    gamma: Fraction = 0.95,
    lam: Fraction = 0.8,
    use_std: bool = True,
    state_key: StateKey = None,
) -> Credit:
    """A = z(GAE on V; the group's steps), V being the mean discounted return from a state.

    GAGPO, arXiv 2605.13217. A state that is seen once has its own return for a value, so where no
    state recurs, only the first step gets credit.
    """
    batch = batch.keyed(state_key)
    value = mean(discount(batch.reward, gamma, batch), batch.state)
    advantages = gae(batch.reward, value, batch.last, gamma, lam)
    normalised = normalise(advantages, batch.group, scale=use_std, ddof=0)
    return Credit(batch, normalised, batch.visitors(batch.state) > 1)
