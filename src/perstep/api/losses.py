"""Making an objective of a plain function."""

from perstep.core.errors import needs_extras
from perstep.core.protocols import Part


def token_loss(loss: Part) -> Part:
    """Make an objective of a function from `tokens` to a tensor with the loss of each.

    `tokens` has the tensors `logprob`, `ratio`, `advantage` and `entropy`. The function's other
    arguments are settings; see `perstep docs extending`.
    """
    with needs_extras():
        from perstep.trainer.objectives.token_loss import objective_of
    return objective_of(loss)
