"""Whether what was played is what an environment's `transitions` describe."""

import math
from collections.abc import Iterable

import numpy as np

from perstep.audit.exact import ADVICE, ROUNDING, Result, Rules
from perstep.core.arrays import Floats
from perstep.core.episode import Episode
from perstep.core.errors import InputError

MAX_LUCK = 6.0  # standard errors, by which play may stray from what the chances promise


def luck(rules: Rules, episodes: Iterable[Episode], policy: Floats, horizon: int) -> Floats:
    """Return the sum of r + V(next) - Q, and its variance. Its mean is 0 by the chances."""
    q, v = rules.solve(policy, horizon)

    def surprise(t: int, move: int, result: Result) -> float:
        ahead = 0.0 if result.state is None else v[t + 1, result.state]
        return float(result.paid + ahead - q[t, move])

    found = np.zeros(2)
    for t, move, result in rules.played(episodes, horizon):
        variance = sum(p * surprise(t, move, r) ** 2 for p, r in rules.results[move])
        found += surprise(t, move, result), variance + (ROUNDING * q[t, move]) ** 2
    return found


def explains(rules: Rules, episodes: Iterable[Episode], policy: Floats) -> bool:
    """Say whether each action was drawn with the probability that `policy` gives its move."""
    return all(
        math.isclose(
            math.exp(sum(step.tokens.logprobs or ())),
            policy[rules.moves[rules.states[step.state or ""], step.text]],
            abs_tol=1e-3,
        )
        for episode in episodes
        for step in episode.steps
        if step.tokens
    )


def require_fair(luck: float, variance: float) -> None:
    """Refuse chances under which the steps that were played would be absurdly lucky or unlucky."""
    if abs(luck) > MAX_LUCK * math.sqrt(variance):
        raise InputError(
            f"play went far {'better' if luck > 0 else 'worse'} than the chances in "
            f"transitions allow, so step draws by other chances. {ADVICE}"
        )
