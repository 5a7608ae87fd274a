"""Depth-first search: keep a good step, draw again after a bad one, and back out of dead ends."""

from collections import defaultdict
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode
from perstep.core.settings import Count
from perstep.search.core import Search
from perstep.search.moves import best, path_of


async def greedy(
    search: Search,
    *,
    branches: Count = 4,
    threshold: float = 0.0,
    backtracks: Annotated[int, Field(ge=0)] = 4,
) -> Episode:
    """Take the first new step that scores at least `threshold` (PRM greedy search).

    A node at which `branches` draws found none is a dead end, and the search returns to its parent.
    At the root, or after `backtracks` returns, it settles for the best of those draws.
    """
    path = [search.root]
    drawn: dict[int, list[Episode]] = defaultdict(list)
    while (node := path[-1]).status == "open":
        tried = drawn[id(node)]
        if len(tried) < branches:
            [child] = await search.propose(node)
            twin = next((other for other in tried if path_of(other) == path_of(child)), child)
            tried.append(twin)
            if twin is child and not await _is_faulty(search, child, threshold):
                path.append(child)
        elif backtracks and node is not search.root:
            backtracks -= 1
            path.pop()
        else:
            path.append(await best(search, tried))
    return node


async def _is_faulty(search: Search, node: Episode, threshold: float) -> bool:
    """A step without a score passes. Where no step has one, the node's own stands for it."""
    [whole] = await search.score([node])
    steps = search.step_scores(node)[len(search.root.steps) :]
    score = steps[-1] if any(score is not None for score in steps) else whole
    return score is not None and score < threshold
