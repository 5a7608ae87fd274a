"""The plainest searches: draw several, and keep the one that the judge likes best."""

from itertools import count

from perstep.core.episode import Episode
from perstep.core.settings import Count
from perstep.search.core import Search
from perstep.search.moves import best, distinct

_USUAL_BRANCHES = 4


async def best_of_n(search: Search, *, branches: Count | None = None) -> Episode:
    """Draw whole episodes independently: `branches` of them, or else until the budget ends.

    Under a budget each is finished and judged before the next begins, so at most one is wasted.
    """
    if not any(search.settings.limits):
        return await best(
            search, await search.propose(search.root, branches or _USUAL_BRANCHES, steps=None)
        )
    drawn: list[Episode] = []
    for _ in range(branches) if branches else count():
        drawn += await search.propose(search.root, steps=None)
        if len(drawn[-1].steps) == len(search.root.steps):  # it cost nothing, and so would the next
            break
        await search.score(drawn)
    return await best(search, drawn)


async def step_best_of_n(search: Search, *, branches: Count = _USUAL_BRANCHES) -> Episode:
    """At each step draw `branches` candidates, and go on from the best alone."""
    node = search.root
    while node.status == "open":
        node = await best(search, distinct(await search.propose(node, branches)))
    return node
