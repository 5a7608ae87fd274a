"""Where along its tree the sampler keeps the states of a model's recurrent layers.

One state can be as large as the keys of a thousand tokens, so it is kept only where a sequence is
likely to go on: at a fork, after a prompt, and after an action. Any other start is computed again
from the nearest of those.
"""

from collections import OrderedDict

from perstep.engine.pages import Page, Path

START, SCRATCH = 0, 1  # the indices of the state before any token, and of one that nothing reads
A_PATH = 4  # states that a path needs: two for a step, its prompt's, and its last action's


class Snapshots:
    """Gives each state an index in the pools. `used` is how many have been given out."""

    def __init__(self) -> None:
        self.used = 2
        self._kept: OrderedDict[tuple[Page, int], int] = OrderedDict()  # the longest idle first
        self._free: list[int] = []

    def latest(self, path: Path) -> tuple[int, int]:
        """Return the depth and the index of the last state on a path."""
        for page, count in zip(reversed(path.pages), reversed(path.counts), strict=True):
            for offset in range(min(count, page.computed), 0, -1):
                if (page, offset) in self._kept:
                    self._kept.move_to_end((page, offset))
                    return page.depth + offset, self._kept[page, offset]
        return 0, START

    def add(self, path: Path, depth: int) -> int:
        """Return the index for the state after so many tokens, which is not kept yet."""
        if not self._free:
            self._free.append(self.used)
            self.used += 1
        index = self._kept[_place(path, depth)] = self._free.pop()
        return index

    def drop(self, path: Path, depth: int) -> None:
        if index := self._kept.pop(_place(path, depth), None):
            self._free.append(index)

    def trim(self, most: int) -> None:
        while len(self._kept) > max(0, most):
            self._free.append(self._kept.popitem(last=False)[1])


def forks(path: Path, start: int) -> set[int]:
    """Return the depths after `start` at which other sequences leave a path."""
    return {
        page.depth + offset
        for page, low, high in path.spans(start, len(path))
        for offset, _ in page.children
        if low < offset <= high and (offset < len(page.tokens) or len(page.children) > 1)
    }


def _place(path: Path, depth: int) -> tuple[Page, int]:
    [(page, _, offset)] = path.spans(depth - 1, depth)
    return page, offset
