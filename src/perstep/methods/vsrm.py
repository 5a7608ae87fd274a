"""VSRM: rewards from the accuracy of answering early."""

from perstep.credit import Batch, Rewards, read_potential


def vsrm(
    batch: Batch,
    *,
    signal: str | None = None,
) -> Rewards:
    """r_t gains the step's rise in accuracy, had it to answer now.

    Our reading of VSRM. With no discount the rises would cancel in a return.
    """
    (batch, _, _, reward), _ = read_potential(batch, signal, usual=("accuracy",), on_last=False)
    return Rewards(batch, reward)
