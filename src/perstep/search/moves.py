"""What strategies share: growing nodes, ranking them, and asking a model about one."""

import asyncio
import math
from collections.abc import Awaitable, Iterable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import Field

from perstep.core.episode import Episode, text_of
from perstep.judges.attempts import step_key
from perstep.judges.llm.render import course, opening
from perstep.judges.llm.windows import joined
from perstep.search.core import Search

T = TypeVar("T")

Rounds: TypeAlias = Annotated[int, Field(ge=0)]


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Await the jobs at once. If one raises, the others end first, so that none outlives us."""
    done = []
    for result in await asyncio.gather(*jobs, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        done.append(result)
    return done


async def ranked(search: Search, nodes: Sequence[Episode]) -> list[Episode]:
    """Return the nodes from best to worst. Ties keep their order, and the unscored come last."""
    scores = await search.score(nodes)
    order = sorted(zip(scores, nodes, strict=True), key=lambda pair: -or_worst(pair[0]))
    return [node for _, node in order]


async def best(search: Search, nodes: Sequence[Episode]) -> Episode:
    return (await ranked(search, nodes))[0]


async def finish(search: Search, node: Episode) -> Episode:
    """Return the node if it has ended, and else one branch of it that is played to its end."""
    return (await search.propose(node, steps=None))[0] if node.status == "open" else node


async def next_turn(
    search: Search, node: Episode, advice: str | None = None, **options: Any
) -> Episode:
    """Return a branch with one more whole turn: a step of the environment, or all of the reply.

    The `options` are those of `Search.propose`.
    """
    steps = 1 if search.executes else None
    return (await search.propose(node, steps=steps, advice=advice, **options))[0]


def or_worst(score: float | None) -> float:
    return -math.inf if score is None else score


def path_of(node: Episode) -> tuple[tuple[str, str], ...]:
    """Return what was done and seen at each step, which is equal for nodes that repeat another."""
    return tuple((step_key(step), text_of(step.observation)) for step in node.steps)


def distinct(nodes: Iterable[Episode]) -> list[Episode]:
    """Return the nodes, less those that repeat an earlier one."""
    first: dict[object, Episode] = {}
    for node in nodes:
        first.setdefault((path_of(node), node.status), node)
    return list(first.values())


async def ask_about(
    search: Search, node: Episode, question: str, choices: Sequence[str] | None = None
) -> str:
    """Return the answer to a question on a node, which is shown without outcome or reference."""
    record = joined([*opening(node), *course(node)])
    prompt = f"This is the record of an agent at work.\n\n{record}\n{question}"
    return (await search.ask([{"role": "user", "content": prompt}], choices=choices)).strip()
