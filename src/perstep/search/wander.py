"""A search that chooses nothing, and so leaves siblings that the policy alone would reach."""

from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode
from perstep.core.settings import Count
from perstep.search.core import Search


async def wander(
    search: Search, *, branches: Count = 4, branch_from: Annotated[int, Field(ge=0)] = 0
) -> Episode:
    """Draw `branches` steps from each node, and go on from a random one. Liang et al. 2024, SPO.

    The first `branch_from` steps are drawn once.
    """
    node = search.root
    while node.status == "open":
        brood = await search.propose(node, branches if len(node.steps) >= branch_from else 1)
        if search.judges:
            await search.score(brood)
        node = search.random.choice(brood)
    return node
