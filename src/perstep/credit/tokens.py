"""A batch with one row a token."""

from collections.abc import Iterable

import numpy as np

from perstep.core.arrays import Flags, Floats
from perstep.core.episode import Step
from perstep.core.steps import token_count
from perstep.credit.batch import Batch, Pool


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


def positions(batch: Batch, x: Floats, judge: str) -> tuple[TokenRows, Floats, TokenRows | None]:
    """Return rows and a judge's score for each: by token if every step has that, or else x.

    The last item is the rows if they are tokens, as `Credit` takes them.
    """
    listed = [by_token(step, judge) for step in batch.steps]
    if not all(listed):
        return TokenRows(batch, [1] * len(batch)), x, None
    rows = TokenRows(batch, map(len, listed))
    return rows, np.array([score for own in listed for score in own], dtype=np.float64), rows


def by_token(step: Step, judge: str | None) -> list[float]:
    """Return a judge's score of each of a step's tokens, or nothing unless it has them all."""
    given = next((f.meta.get("by_token") for f in step.feedback if f.source == judge), None)
    return given if isinstance(given, list) and len(given) == token_count(step) else []
