"""StepSearch: rewards for the evidence that each search adds."""

from perstep.credit import Batch, Rewards, read_signal


def stepsearch(
    batch: Batch,
    *,
    step_weight: float = 0.6,
    signal: str = "retrieval_gain",
    missing: float | None = None,
) -> Rewards:
    """r_t gains step_weight times the step's new evidence, less its repeats.

    StepSearch. The judge `retrieval_gain` gives the signal.
    """
    batch, found, _, _ = read_signal(batch, signal, missing)
    return Rewards(batch, batch.reward + step_weight * found)
