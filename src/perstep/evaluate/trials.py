"""What repeated trials of a task say: pass@k and pass^k."""

import numpy as np

from perstep.core.errors import InputError
from perstep.evaluate.intervals import Floats, Ints


def pass_hat_k(trials: Ints, wins: Ints, k: int) -> Floats:
    """The chance that k trials of each task all succeed: C(c, k) / C(n, k), for c wins in n.

    Yao et al. 2024, tau-bench.
    """
    if not 1 <= k <= trials.min():
        raise InputError(f"k is {k}, and must be from 1 to a task's trials, here {trials.min()}")
    chance = np.ones(len(trials))
    for drawn in range(k):
        chance *= np.maximum(wins - drawn, 0) / (trials - drawn)
    return chance


def pass_at_k(trials: Ints, wins: Ints, k: int) -> Floats:
    """The chance that one or more of k trials succeeds: 1 - C(n - c, k) / C(n, k).

    Chen et al. 2021, HumanEval.
    """
    return 1 - pass_hat_k(trials, trials - wins, k)


def usual_ks(trials: Ints) -> list[int]:
    """Return 1 to 16, the powers of two, and the most trials that half of the tasks have."""
    if not trials.size:
        return []
    most = int(np.sort(trials)[len(trials) // 2])
    ks = {*range(1, 17), *(2**power for power in range(most.bit_length())), most}
    return sorted(k for k in ks if k <= most)
