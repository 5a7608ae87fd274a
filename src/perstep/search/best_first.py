"""Best-first search by the returns of rollouts, which leaves a tree of valued steps."""

from statistics import fmean

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.settings import Count
from perstep.search.core import Search
from perstep.search.moves import distinct, or_worst, together


async def best_first(
    search: Search, *, rounds: Count = 4, branches: Count = 3, value_rollouts: Count = 4
) -> Episode:
    """Each round, expand the most valuable leaf of the whole tree. He et al. 2024, Tree-PLV.

    A step's value, which it keeps as `q`, is the mean return of rollouts from it.
    """
    if not (search.executes and search.settings.reveal == "outcome"):
        raise InputError("best_first needs level = 'episode' and reveal = 'outcome'")

    async def value(node: Episode) -> float | None:
        goes_on = node.status == "open"
        ends = await search.propose(node, value_rollouts, steps=None) if goes_on else [node]
        if not (returns := [end.score for end in ends if end.score is not None]):
            return None
        node.steps[-1].meta["q"] = q = fmean(returns)
        return q

    leaves = [(0.0, search.root)]
    for _ in range(rounds):
        brood = distinct(await search.propose(leaves.pop()[1], branches))
        values = map(or_worst, await together(map(value, brood)))
        leaves += [leaf for leaf in zip(values, brood, strict=True) if leaf[1].status == "open"]
        if not (leaves := sorted(leaves, key=lambda leaf: leaf[0])):
            break
    ended = (node for node in search.nodes if node.status in ("done", "truncated"))
    return max(ended, key=lambda node: or_worst(node.score))
