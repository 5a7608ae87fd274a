"""A batch with one row a token."""

from collections.abc import Iterable

import numpy as np

from perstep.credit.batch import Batch, Flags, Floats, Pool
from perstep.episode import Step


class TokenRows:
    """The policy's tokens alone. Observations have no rows, so they neither cut nor discount."""

    def __init__(self, batch: Batch, counts: Iterable[int]) -> None:
        self.step: Pool = np.repeat(np.arange(len(batch)), np.fromiter(counts, dtype=np.intp))
        self.opens: Flags = np.diff(self.step, prepend=-1) != 0
        self.closes: Flags = np.diff(self.step, append=-1) != 0
        self.last: Flags = self.closes & batch.last[self.step]
        self.agent: Pool = batch.agent[self.step]

    def at_close(self, x: Floats) -> Floats:
        """Put each step's number on its last token, and 0 on the others."""
        return np.where(self.closes, x[self.step], 0.0)


def token_count(step: Step) -> int | None:
    """Return the length of a step's action in tokens, if its `tokens` or its `meta` gives one."""
    count = len(step.tokens.action) if step.tokens else step.meta.get("tokens")
    return count if isinstance(count, int) and count > 0 else None
