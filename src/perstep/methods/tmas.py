"""TMAS: rewards for drawing on experience, and for exploring."""

import numpy as np

from perstep.credit import Batch, Credit, NonNegative, mean, normalise


def banked(batch: Batch, *, bonus: NonNegative = 0.5, use_std: bool = True) -> Credit:
    """A = z(R + bonus b; the attempts that were told the same), for the search `banks`.

    Our reading of TMAS. For a success that drew on experience, b is the share of its group's first
    attempts that failed. For an attempt that was to explore, it is 1 if that did, and else -1.
    """
    told = [own if isinstance(own := e.meta.get("bank"), dict) else {} for e in batch.episodes]
    counted, first = batch.once(batch.group), batch.spread(not own for own in told) > 0
    hardness = mean((~batch.success).astype(np.float64), batch.group, counted & first)
    drew = batch.spread(own.get("name") == "experience" for own in told) * batch.success
    explored = batch.spread(2 * own["novel"] - 1 if "novel" in own else 0 for own in told)
    peers = batch.pool((told[i].get("round"), told[i].get("name")) for i in batch.episode)
    worth = batch.score + bonus * (drew * hardness + explored)
    advantages = normalise(worth, peers, batch.once(peers), scale=use_std)
    return Credit(batch, advantages, batch.visitors(peers) > 1)
