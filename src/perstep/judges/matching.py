"""Pairing the calls that were made with those that were expected, and how each pair differs."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from perstep.judges.attempts import Attempt
from perstep.judges.finding import quote

ABSENT: Any = object()


class Expected(BaseModel):
    """A call that should be made. With `compare_args`, only those arguments matter."""

    name: str
    arguments: Any = {}
    requestor: Literal["assistant", "user"] = "assistant"
    compare_args: list[str] | None = None

    def fits(self, attempt: Attempt) -> bool:
        """Say whether the attempt is a call of this tool, by the right party."""
        return (self.name, self.requestor == "user") == (attempt.name, attempt.by_user)

    def differences(self, attempt: Attempt) -> list["Difference"]:
        """Return where the attempt's arguments differ."""
        return list(_differences(self._compared(self.arguments), self._compared(attempt.arguments)))

    def distance(self, attempt: Attempt) -> float:
        """Return how far the arguments are apart: 1 for each that differs, and a little a leaf."""
        found = self.differences(attempt)
        return len({d.path[:1] for d in found}) + len(found) / (len(found) + 1)

    def corrected(self, arguments: Any) -> Any:
        """Return these arguments with those that matter put right."""
        if self.compare_args is None or not isinstance(arguments, dict):
            return self.arguments
        free = {key: value for key, value in arguments.items() if key not in self.compare_args}
        return free | self._compared(self.arguments)

    def _compared(self, arguments: Any) -> Any:
        if self.compare_args is None or not isinstance(arguments, dict):
            return arguments
        return {key: value for key, value in arguments.items() if key in self.compare_args}


class Difference(NamedTuple):
    """A place in the arguments, and what each side has there. Either may be `ABSENT`."""

    path: tuple[str | int, ...]
    expected: Any
    found: Any

    @property
    def where(self) -> str:
        """The path as `flights[0].date`."""
        parts = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        return "".join(parts).removeprefix(".") or "arguments"

    def __str__(self) -> str:
        expected, found = (
            "nothing" if value is ABSENT else quote(json.dumps(value, ensure_ascii=False))
            for value in (self.expected, self.found)
        )
        return f"{self.where}: expected {expected}, found {found}"


def _differences(expected: Any, found: Any, *path: str | int) -> Iterator[Difference]:
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in expected | found:
            yield from _differences(expected.get(key, ABSENT), found.get(key, ABSENT), *path, key)
    elif isinstance(expected, list) and isinstance(found, list):
        for i in range(max(len(expected), len(found))):
            pair = (items[i] if i < len(items) else ABSENT for items in (expected, found))
            yield from _differences(*pair, *path, i)
    elif expected != found:
        yield Difference(path, expected, found)


def assignment(expected: Sequence[Expected], made: Sequence[Attempt]) -> dict[int, int]:
    """Map places in `made` to places in `expected`: as many pairs as fit, at least total distance.

    Exact pairs come first, so that two near misses never break up a right call. Of equal calls the
    earlier is paired.
    """
    pairs: dict[int, int] = {}
    for j, wanted in enumerate(expected):
        same = (i for i, a in enumerate(made) if wanted.fits(a) and not wanted.differences(a))
        if (at := next((i for i in same if i not in pairs), None)) is not None:
            pairs[at] = j
    rows = [i for i in range(len(made)) if i not in pairs]
    cols = sorted(set(range(len(expected))) - set(pairs.values()))
    fits = np.array([[expected[j].fits(made[i]) for j in cols] for i in rows])
    if not fits.any():
        return pairs
    from scipy.optimize import linear_sum_assignment

    cost = np.array([[expected[j].distance(made[i]) for j in cols] for i in rows])
    chosen = zip(*linear_sum_assignment(np.where(fits, cost, cost.sum() + 1)), strict=True)
    return pairs | {rows[r]: cols[c] for r, c in chosen if fits[r, c]}
