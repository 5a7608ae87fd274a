"""TP-GRPO: verdicts on thoughts, weighted by difficulty."""

import numpy as np

from perstep.credit import Batch, Credit, among_episodes, mean, normalise, read_signal, total


def tp_grpo(
    batch: Batch,
    *,
    step_weight: float = 1.0,
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = 0.0,
) -> Credit:
    """A = z(R) + step_weight (1 - accuracy) (v - the mean v of the group's thoughts) / n.

    Our reading of TP-GRPO. A thought is a run of n steps with one verdict v, the signal's sign, so
    cutting it into more steps earns nothing. Verdicts count for less as the group's accuracy rises.
    """
    batch, x, _, _ = read_signal(batch.whole(), signal, missing, usual=("label",))
    verdict = np.sign(x)
    opens = (
        batch.first | (np.diff(verdict, prepend=0) != 0) | (np.diff(batch.agent, prepend=0) != 0)
    )
    size = total(np.ones(len(batch)), np.cumsum(opens))
    accuracy = mean(batch.success.astype(np.float64), batch.group, batch.once(batch.group))
    step_term = (1 - accuracy) * normalise(verdict, batch.group, opens & batch.own) / size
    episode_term = among_episodes(batch.score, batch, scale=use_std)
    return Credit(batch, episode_term + step_weight * step_term, batch.has_peer)
