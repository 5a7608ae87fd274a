"""Handing a turn to a stronger model, and labelling what came of not doing so."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from perstep.core.episode import Episode, Feedback
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.judges.finding import Found
from perstep.search.core import Search
from perstep.search.moves import finish
from perstep.search.objections import doubts

ROUTE = "route"


async def route(
    search: Search,
    *,
    strong_model: Location,
    route_on: Literal["state", "draft"] = "state",
    threshold: float = 0.0,
) -> Episode:
    """Let `strong_model` write the turn if a judge doubts the last step, or the policy's draft."""
    if search.executes:
        raise InputError('routing picks the writer of one reply, and so needs level = "reply"')
    root, draft = search.root, None
    if route_on == "draft":
        found = await doubts(search, draft := await finish(search, root), threshold)
    else:
        found = await doubts(search, root, threshold, len(root.steps) - 1) if root.steps else []
    if found or not draft:
        [draft] = await search.propose(root, steps=None, model=str(strong_model) if found else None)
    for step in draft.steps[len(root.steps) :]:
        step.meta[ROUTE] = "strong" if found else "own"
    return draft


def coped(episodes: list[Episode]) -> Iterator[Found]:
    """Label each step after which the policy kept the turn: 1 if the episode succeeded, or -1.

    A judge that is fitted to these labels says whether the policy can cope from a state on.
    """
    for episode in episodes:
        for step, following in pairwise(episode.steps if episode.success is not None else ()):
            if following.meta.get(ROUTE) == "own" and not following.continues:
                yield step, Feedback(source="", kind="label", score=1 if episode.success else -1)
