"""StepTool: rewards for each tool call."""

from perstep import calls
from perstep.core import was_executed
from perstep.credit import Batch, Rewards, column, read_signal


def steptool(
    batch: Batch,
    *,
    bonus: float = 0.5,
    signal: str | None = None,
    missing: float | None = 0.0,
) -> Rewards:
    """r_t gains the step's judged contribution, and `bonus` if it made calls and all succeeded.

    StepTool. Their code multiplies each score by the number of scores after it; this does not.
    """
    batch, _, _, reward = read_signal(batch, signal, missing, usual=("contribution",))
    worked = column(batch, lambda step: bool(calls(step)) and was_executed(step))
    return Rewards(batch, reward + bonus * worked)
