"""Credit from the graph of states that a group's episodes trace out together."""

import numpy as np

from perstep.credit.batch import Batch, Floats
from perstep.credit.operations import Fraction, carry, denoise, discount, normalise, total

OBSERVATION_TRUST = 0.5


def graph(batch: Batch, *, gamma: Fraction = 1.0, trust: Fraction | None = None) -> Floats:
    """A_t = r_t + gamma V(next) - V(state) + A_(t-1) / n², for a state seen by n episodes.

    V solves the group's empirical transition graph, so a step is judged by everything that
    followed its next state in any episode, and not by its own episode's luck.

    At a state that one episode saw, V is that episode's own future: the step before looks
    straight through it, and the step itself has no comparison, so it inherits the credit of the
    step before. Before the first step stands the group baseline. If no state recurs, every step
    thus gets its return less the group's mean, as in GRPO.

    V(next) misleads when a state hides part of what matters, such as an earlier mistake. `trust`
    is its weight against the episode's own return from there, which cannot mislead. By default
    it is 1 for a state that the environment declared, and 1/2 for a mere observation.
    """
    value = state_values(batch, gamma)
    declared = np.array([step.state is not None for step in batch.steps])
    weight = np.where(declared, 1.0, OBSERVATION_TRUST) if trust is None else trust
    ahead = weight * value + (1 - weight) * discount(batch.reward, gamma, batch)
    error = batch.reward + gamma * np.where(batch.last, 0.0, np.roll(ahead, -1)) - value

    inherit = 1.0 / batch.visitors(batch.state) ** 2
    enters = batch.once(batch.group)
    earned = batch.score - discount(batch.reward, 1.0, batch)  # the rewards before this step
    opening = normalise(earned + value, batch.group, enters)
    advantage = carry(error + enters * inherit * opening, ~enters * inherit)
    return denoise(advantage, total(np.abs(batch.reward) + np.abs(value), batch.group))


def state_values(batch: Batch, gamma: float) -> Floats:
    """Return V of each step's state, where V(s) is the mean of r + gamma V(next) over steps from s.

    Every state leads to some episode's end, so the system has one solution even at gamma = 1.
    """
    from scipy.sparse import coo_array, diags_array  # slow to import, and only this needs it
    from scipy.sparse.linalg import spsolve

    visits = np.bincount(batch.state).astype(np.float64)
    goes_on = np.flatnonzero(~batch.last)
    edges = batch.state[goes_on], batch.state[goes_on + 1]
    moves = coo_array((np.ones(len(goes_on)), edges), shape=(len(visits),) * 2)
    system = (diags_array(visits) - gamma * moves).tocsc()
    values: Floats = spsolve(system, np.bincount(batch.state, batch.reward))
    return values[batch.state]
