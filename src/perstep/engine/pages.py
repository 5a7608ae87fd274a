"""The sampler's prefix tree, cut into pages that are shared, held, and evicted from the leaves.

A sequence may leave a page at any token, and then goes on in a page of its own. Keys carry their
positions, so a path needs no copy: it is a list of pages, and how much of each is on it.
"""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from perstep.core.sequences import shared_length
from perstep.engine.tree import Ids


@dataclass(eq=False, slots=True)
class Page:
    """Consecutive tokens, of which the first is at `depth`."""

    parent: "Page | None" = None
    fork: tuple[int, int] = (0, 0)  # after how many of the parent's tokens, and with which token
    depth: int = 0
    tokens: Ids = ()
    children: "dict[tuple[int, int], Page]" = field(default_factory=dict)  # by their forks
    index: int | None = None  # in the pools, once something is to be computed
    computed: int = 0
    holders: int = 0


class Path:
    """A sequence in the tree. Its pages stay there for as long as it is held."""

    def __init__(self) -> None:
        self.length = 0
        self.pages: list[Page] = []
        self.counts = array("q")  # of each page's tokens
        self.indices = array("q")  # of those that have been placed
        self.prompt: int | None = None  # its length when it was first read

    def __len__(self) -> int:
        return self.length

    def computed(self) -> int:
        """Return how many of its first tokens are."""
        for place in reversed(range(len(self.pages))):
            if (page := self.pages[place]).computed:
                return page.depth + min(page.computed, self.counts[place])
        return 0

    def spans(self, start: int, stop: int) -> Iterator[tuple[Page, int, int]]:
        """Yield the pages between two depths, each with the offsets of its part."""
        place = bisect_right(self.pages, start, key=attrgetter("depth")) - 1
        while start < stop:
            page = self.pages[place]
            end = min(stop, page.depth + self.counts[place])
            yield page, start - page.depth, end - page.depth
            start, place = end, place + 1


class Pages:
    """Adding a token to a path takes the same time at any depth.

    Attributes:
        size: The tokens of a page.
        held: How many pages are on some path.
        depths: That of the page at each index that has been given out. Index 0 is no page's.
    """

    def __init__(self, size: int) -> None:
        self.size, self.held, self.depths = size, 0, array("i", [0])
        self._root = Page()
        self._idle: OrderedDict[Page, None] = OrderedDict()  # a page comes after its descendants

    @property
    def used(self) -> int:
        return len(self.depths)

    def extend(self, path: Path, ids: Ids) -> None:
        done = 0
        while done < len(ids):
            page, offset = (path.pages[-1], path.counts[-1]) if path.pages else (self._root, 0)
            rest = ids[done : done + self.size - offset]
            if path.pages and offset == len(page.tokens):
                page.tokens += rest
            if count := shared_length(page.tokens[offset:], rest):
                path.counts[-1] += count
                path.length, done = path.length + count, done + count
            else:
                self._enter(path, page, (offset, ids[done]))

    def release(self, path: Path) -> None:
        for page in reversed(path.pages):
            page.holders -= 1
            if page.holders:
                continue
            self.held -= 1
            if page.index is None:
                _detach(page)
            else:
                self._idle[page] = None

    def place(self, path: Path, capacity: int) -> None:
        """Give each of its pages an index. Past `capacity`, take those of the longest idle."""
        for page in path.pages[len(path.indices) :]:
            if page.index is None and self.used >= capacity and self._idle:
                evicted, _ = self._idle.popitem(last=False)
                page.index = evicted.index
                _detach(evicted)
            if page.index is None:
                page.index = self.used
                self.depths.append(0)
            self.depths[page.index] = page.depth
            path.indices.append(page.index)

    def _enter(self, path: Path, parent: Page, fork: tuple[int, int]) -> None:
        if (page := parent.children.get(fork)) is None:
            page = parent.children[fork] = Page(parent, fork, len(path))
        if not page.holders:
            self.held += 1
            self._idle.pop(page, None)
        page.holders += 1
        path.pages.append(page)
        path.counts.append(0)


def _detach(page: Page) -> None:
    assert page.parent
    del page.parent.children[page.fork]
