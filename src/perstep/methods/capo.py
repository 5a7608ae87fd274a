"""CAPO: a judge's verdicts lower the credit of wrong steps."""

from perstep.credit import Batch, Credit, NonNegative, normalise, read_signal


def capo(
    batch: Batch,
    *,
    judge_weight: NonNegative = 0.5,
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = 0.0,
) -> Credit:
    """A = z(R - judge_weight [the step was judged wrong]; the group's steps).

    Our reading of CAPO. With a weight below 1, a wrong step of a success still beats a failure.
    """
    batch, x, _, _ = read_signal(batch, signal, missing, usual=("hindsight", "label"))
    worth = batch.score - judge_weight * (x < 0)
    return Credit(batch, normalise(worth, batch.group, scale=use_std), batch.has_peer)
