"""Searches that go forward a step at a time, and drop all but the best."""

from perstep.core.episode import Episode
from perstep.core.settings import Count
from perstep.search.core import Search
from perstep.search.moves import best, distinct, ranked, together


async def beam(search: Search, *, width: Count = 2, branches: Count = 2) -> Episode:
    """Sample `width * branches` steps among the `width` best nodes, until none is left open.

    After Hugging Face's search-and-learn, whose `n` is that product. Every node that ends is a
    candidate, however late. Equal nodes take one place.
    """
    kept, ended, total = [search.root], [], width * branches
    while kept:
        shares = (len(range(place, total, len(kept))) for place in range(len(kept)))
        broods = await together(map(search.propose, kept, shares))
        grown = distinct(node for brood in broods for node in brood)
        order = await ranked(search, grown)
        ended += [node for node in grown if node.status != "open"]
        kept = [node for node in order if node.status == "open"][:width]
    return await best(search, ended)


async def dvts(search: Search, *, width: Count = 2, branches: Count = 2) -> Episode:
    """Grow `width` trees apart. Each keeps the best of `branches` steps, until that one ends.

    Diverse verifier tree search, after search-and-learn. A node that is still open is no candidate.
    """

    async def tree() -> list[Episode]:
        node, ended = search.root, []
        while node.status == "open":
            brood = distinct(await search.propose(node, branches))
            node = await best(search, brood)
            ended += [child for child in brood if child.status != "open"]
        return ended

    trees = await together(tree() for _ in range(width))
    return await best(search, [node for ended in trees for node in ended])
