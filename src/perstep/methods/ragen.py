"""RAGEN: keeping the groups whose returns vary most."""

import math

from perstep import Episode
from perstep.core import Share, groups, spread
from perstep.transforms import filter_by


def most_varied(episodes: list[Episode], *, keep_groups: Share = 0.25) -> list[Episode]:
    """Keep the floor(keep_groups * n) groups whose returns vary most. Wang et al. 2025, RAGEN.

    Their code keeps nothing of fewer than four groups. This keeps at least one. A group with no
    score at all is not among the n.
    """
    scored = (group for group in groups(episodes) if any(e.score is not None for e in group))
    ranked = sorted(scored, key=spread, reverse=True)
    most = max(1, math.floor(round(keep_groups * len(ranked), 9)))
    kept = {id(group[0]) for group in ranked[:most]}
    return filter_by(episodes, where=lambda group: id(group[0]) in kept, unit="group")
