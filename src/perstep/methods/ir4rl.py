"""IR4RL: rewards from rendering each element of a picture."""

import numpy as np

from perstep.credit import Batch, Credit, NonNegative, among_episodes, mean, read_signal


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
