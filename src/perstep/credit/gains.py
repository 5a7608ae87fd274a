"""Estimators that pay a step for how much better it made a picture."""

import numpy as np

from perstep.credit.batch import Batch
from perstep.credit.operations import NonNegative, among_episodes, mean, normalise
from perstep.credit.result import Credit
from perstep.credit.signals import read_signal


def dense_grpo(batch: Batch, *, use_std: bool = True, signal: str = "env") -> Credit:
    """A_t = z(x_t - x_(t-1); the group's steps at this turn), x being the score after a step.

    Our reading of DenseGRPO. A group starts alike, so the score at its start drops out.
    """
    batch, x, _, _ = read_signal(batch.whole(), signal)
    gain = x - np.where(batch.first, 0.0, np.roll(x, 1))
    advantages = normalise(gain, batch.same_turn, scale=use_std)
    return Credit(batch, advantages, batch.visitors(batch.same_turn) > 1, meta={"gain": gain})


def render_progress(
    batch: Batch, *, step_weight: NonNegative = 1.0, use_std: bool = True, signal: str = "render"
) -> Credit:
    """A = z(R) + step_weight g / rms(g; the group's steps), g being the gain of a step's element.

    Our reading of IR4RL. A gain is not centred, so an element that does harm is never favoured.
    """
    batch, gain, _, _ = read_signal(batch.whole(), signal, missing=0.0)
    size = np.sqrt(mean(gain**2, batch.group))
    progress = np.divide(gain, size, out=np.zeros_like(gain), where=size > 0)
    advantages = among_episodes(batch.score, batch, scale=use_std) + step_weight * progress
    return Credit(batch, advantages, batch.has_peer)
