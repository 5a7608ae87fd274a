"""The Waypoint Coverage Reward: partial credit for failures."""

from perstep.credit import Batch, Fraction, Rewards, as_return, read_signal, total


def waypoints(batch: Batch, *, alpha: Fraction = 0.3, signal: str = "waypoints") -> Rewards:
    """R = the return, plus for a failure alpha (the share of waypoints that its actions name).

    Our reading of the Waypoint Coverage Reward. The judge `waypoints` gives each step's share.
    """
    batch, x, _, _ = read_signal(batch, signal)
    return as_return(batch, batch.score + ~batch.success * alpha * total(x, batch.episode))
