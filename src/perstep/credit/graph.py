"""Credit from the graph of states that a group's episodes trace out together."""

import numpy as np

from perstep.core.arrays import Floats
from perstep.credit.batch import Batch, Pool, number
from perstep.credit.operations import (
    Fraction,
    NonNegative,
    carry,
    denoise,
    discount,
    mean,
    normalise,
    total,
)
from perstep.credit.result import Credit
from perstep.credit.states import StateKey

OBSERVATION_TRUST = 0.5


def graph(
    batch: Batch,
    *,
    gamma: Fraction = 1.0,
    trust: Fraction | None = None,
    smoothing: NonNegative = 1.0,
    share: bool = False,
    state_key: StateKey = None,
) -> Credit:
    """A = Q(state, action) - V(state), plus inherited credit where few episodes saw the state.

    V solves the empirical transition graph, and Q is the mean of r + gamma V(next) over the steps
    that took this action here. A step is thus judged by all that followed in any episode, and not
    by its own episode's luck. With `share`, all groups make one graph.

    Q misleads when a state hides part of what matters, such as an earlier mistake. `trust` is its
    weight against the episode's own return from there, which cannot mislead. By default it is 1
    for a state that the environment declared, and 1/2 for a mere observation.

    Its close kin are GraphGPO, which scores such a graph by the distance to a success, and GAGPO,
    which runs GAE on each state's mean return.
    """
    batch = batch.keyed(state_key)
    weight = trust_by_step(batch, OBSERVATION_TRUST) if trust is None else trust
    return graph_credit(batch, gamma, weight, smoothing, share)


def trust_by_step(batch: Batch, of_observation: Floats | float) -> Floats:
    """Return the weight of each step's Q: 1 in a declared state, and else `of_observation`."""
    return np.where([step.state is not None for step in batch.steps], 1.0, of_observation)


def graph_credit(
    batch: Batch, gamma: float, weight: Floats | float, smoothing: float, share: bool
) -> Credit:
    """Return the credit of `graph`, with this weight on each step's Q."""
    state = number(zip(batch.agent, batch.state_keys, strict=True)) if share else batch.state
    returns = discount(batch.reward, gamma, batch)
    value = state_values(batch, state, returns, gamma, smoothing)
    sampled = batch.reward + gamma * np.where(batch.last, 0.0, np.roll(value, -1))
    move = number((s, step.text or object()) for s, step in zip(state, batch.steps, strict=True))
    error = weight * sampled + (1 - weight) * returns - value
    luck = weight * (sampled - mean(sampled, move))

    advantage = error - luck + inherited(batch, state, sampled - value, value, returns)
    size = total(np.abs(batch.reward) + np.abs(value), batch.group)
    return Credit(batch, denoise(advantage, size), batch.visitors(state) > 1)


def state_values(
    batch: Batch, state: Pool, returns: Floats, gamma: float, smoothing: float
) -> Floats:
    """Return V of each step's state: the mean of r + gamma V(next) over the steps from it.

    A state seen once has its episode's future for a value, so the step before it looks straight
    through to the next state that is better known.

    Where episodes go round in circles, a few of them leave V flat in places and steep in others.
    In such a group, each recurring state also gets `smoothing` imagined steps, which say that it is
    worth what the last recurring state before it was, less what was paid out on the way.

    Every state leads to some episode's end, so the system has one solution even at gamma = 1.
    """
    from scipy.sparse import coo_array  # slow to import, and only this needs it

    from perstep.credit.solving import solve

    rows, ones = np.arange(len(batch)), np.ones(len(batch))
    known = (total(ones, state) > 1) | batch.first
    before = np.roll(np.maximum.accumulate(np.where(known, rows, 0)), 1)
    circles = total(ones * ~batch.once(state), batch.group) > 0
    arrives = circles & known & ~batch.first & (state[before] != state)
    pull = smoothing * arrives / np.maximum(total(ones * arrives, state), 1)

    weights = np.concatenate([1 + pull, -gamma * ~batch.last, -pull])
    towards = np.concatenate([state, np.roll(state, -1), state[before]])
    system = coo_array((weights, (np.tile(state, 3), towards))).tocsr()
    system.eliminate_zeros()
    paid = np.bincount(state, batch.reward + pull * (returns - returns[before]))
    return solve(system, paid.astype(float))[state]


def inherited(batch: Batch, state: Pool, error: Floats, value: Floats, returns: Floats) -> Floats:
    """I_t = (I_(t-1) + error_(t-1) - surprise_(t-1)) / n², for a state seen by n episodes.

    A step with no comparison takes on the credit of the step before, and before the first step
    stands the group baseline. If no state recurs, each step thus gets its return less the group's
    mean, as in GRPO. A step cannot have earned an earlier reward, so whatever was surprising in
    that is taken out. Steps that one episode repeats in a loop lead nowhere: they pass the credit
    on, but keep little of it.
    """
    visitors, enters = batch.visitors(state), batch.once(batch.group)
    earned = batch.score - discount(batch.reward, 1.0, batch)  # the rewards before this step
    opening = normalise(earned + value, batch.group, enters)

    paid, goes_on = returns - np.roll(returns, -1), ~batch.last
    expected = np.where(
        visitors > 1, mean(paid, state, goes_on), mean(paid, batch.same_turn, goes_on)
    )
    handed = np.where(enters, opening, np.roll(error - (paid - expected), 1))
    passing = carry(handed / visitors**2, ~enters / visitors**2)
    return passing * (visitors / total(np.ones(len(batch)), state)) ** 2
