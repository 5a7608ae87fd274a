"""Bidirectional evolutionary search: subgoals score attempts, which grow and are recombined."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Annotated, NamedTuple

from pydantic import Field

from perstep.core.episode import Episode
from perstep.core.prompts import prompt_text
from perstep.core.settings import Count
from perstep.engine.budget import OutOfBudgetError
from perstep.judges.llm.render import Block
from perstep.search.core import Search
from perstep.search.moves import ask_about, finish, path_of, together

_MOST_PARTS = 3
_SHARPNESS = 4.0  # an attempt that meets every subgoal is drawn e^4 times as often as one with none
_ITEM = re.compile(r"^\s*[-*] +(\S.*)", re.MULTILINE)


class Goal(NamedTuple):
    text: str
    parts: Sequence["Goal"] = ()


async def bes(
    search: Search,
    *,
    rounds: Count = 16,
    goal_depth: Annotated[int, Field(ge=1, le=3)] = 2,
    crossover: Annotated[float, Field(ge=0, le=1)] = 0.3,
) -> Episode:
    """Split the task into a tree of subgoals, and score each attempt by the share that it meets.

    Each round draws attempts by a softmax of that score. It adds a step to one, or with the chance
    `crossover` follows the start of one with the end of another, whose actions are taken again.
    """
    goal = await _split(search, "The agent's task is done.", goal_depth)
    pool, scores = [search.root], [0.0]

    def drawn(among: Sequence[int]) -> Episode:
        weights = [math.exp(_SHARPNESS * scores[place]) for place in among]
        return pool[search.random.choices(among, weights)[0]]

    async def add(node: Episode) -> None:
        if path_of(node) not in map(path_of, pool):
            scores.append(await progress(search, node, goal))
            pool.append(node)

    with suppress(OutOfBudgetError):
        for _ in range(rounds):
            if len(pool) > 2 and search.random.random() < crossover:
                attempts = range(1, len(pool))
                await add(await _crossed(search, drawn(attempts), drawn(attempts)))
            else:
                unfinished = [place for place, node in enumerate(pool) if node.status == "open"]
                await add((await search.propose(drawn(unfinished)))[0])
        await add(await finish(search, pool[scores.index(max(scores))]))
    top = max(range(len(pool)), key=lambda place: (pool[place].status != "open", scores[place]))
    return await finish(search, pool[top])


async def progress(search: Search, node: Episode, goal: Goal) -> float:
    """Return 1 if the goal is met, and else half the mean progress on its parts."""
    answer = await ask_about(
        search, node, f"{Block('goal', goal.text)}{prompt_text('bes.check')}", ("yes", "no")
    )
    if answer.casefold().startswith("yes"):
        return 1.0
    return fmean(await together(progress(search, node, part) for part in goal.parts) or [0]) / 2


async def _split(search: Search, text: str, depth: int) -> Goal:
    if not depth:
        return Goal(text)
    reply = await ask_about(
        search,
        search.root,
        f"{Block('goal', text)}{prompt_text('bes.split').format(most=_MOST_PARTS)}",
    )
    parts = _ITEM.findall(reply)[:_MOST_PARTS]
    return Goal(text, await together(_split(search, part, depth - 1) for part in parts))


async def _crossed(search: Search, head: Episode, tail: Episode) -> Episode:
    """Cut each at a random step. The steps of the tail are taken for as long as it stays open."""
    first = len(search.root.steps)
    keep = search.random.randint(first, len(head.steps) - (head.status != "open"))
    opening, *rest = tail.steps[search.random.randrange(first, len(tail.steps)) :]
    node = await search.put(head, opening.action or "", keep=keep)
    for step in rest:
        if node.status == "open":
            node = await search.put(node, step.action or "")
    return node
