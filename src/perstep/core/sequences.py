"""Sequences that share their beginnings, such as token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the length of the common prefix of two sequences of one type. Slices compare fast."""
    low, high = 0, min(len(a), len(b))
    middle = high
    while low < high:
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class SharedIds:
    """Ids that begin as earlier ones do, and are not written out until they are read.

    Each of the `edits` keeps so many ids of the sequence before it, and adds its own. These are the
    first `length` ids after the edit at `place`.
    """

    edits: Sequence[tuple[int, list[int]]]
    place: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        pieces, missing, place = [], self.length, self.place
        while missing:
            keep, added = self.edits[place]
            if keep < missing:
                pieces.append(added[: missing - keep])
                missing = keep
            place -= 1
        return chain.from_iterable(reversed(pieces))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | SharedIds) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    __hash__ = None  # type: ignore[assignment]

    def edit_after(self, before: "SharedIds", then: list[int]) -> tuple[int, list[int]] | None:
        """Return how many ids these keep of `before + then` and which they add, if it is known."""
        if self.edits is not before.edits or self.place != before.place + 1:
            return None
        kept_before, added_before = self.edits[before.place]
        if added_before[before.length - kept_before :] != then:
            return None
        keep, added = self.edits[self.place]
        return keep, added[: self.length - keep]
