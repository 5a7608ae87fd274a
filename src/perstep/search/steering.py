"""Strategies that never take a turn back, and instead advise the next from what came of it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode
from perstep.core.prompts import prompt_text
from perstep.search.core import Search
from perstep.search.moves import ask_about, next_turn
from perstep.search.objections import Fault, last_faults

PLAN = "plan"


async def guide(search: Search, *, threshold: float = 0.0) -> Episode:
    """After a turn that went wrong, and only then, show the next the judges' words on it."""

    async def turn(node: Episode) -> Episode:
        return await next_turn(
            search, node, _words(await last_faults(search, node, threshold)) or None
        )

    return await _to_the_end(search, turn)


async def replan(
    search: Search,
    *,
    operators: Annotated[Mapping[str, str], Field(min_length=1)],
    threshold: float = 0.0,
) -> Episode:
    """Before each turn, a designer plans anew from the results, the faults and its last plan."""
    menu = "\n".join(f"{name}: {meaning}" for name, meaning in operators.items())

    async def turn(node: Episode) -> Episode:
        notes = {
            "Your last plan": node.steps[-1].meta.get(PLAN) if node.steps else None,
            "What went wrong in the last step": _words(await last_faults(search, node, threshold)),
        }
        known = "".join(f"{title}:\n{note}\n\n" for title, note in notes.items() if note)
        plan = await ask_about(search, node, f"{known}{prompt_text('replan.design')}\n{menu}")
        after = await next_turn(
            search, node, f"Your plan:\n{plan}\n\nCarry out its first line now."
        )
        for step in after.steps[len(node.steps) :]:
            step.meta[PLAN] = plan
        return after

    return await _to_the_end(search, turn)


async def _to_the_end(search: Search, turn: Callable[[Episode], Awaitable[Episode]]) -> Episode:
    node = search.root
    while node.status == "open":
        node = await turn(node)
    return node


def _words(found: list[Fault]) -> str:
    return "\n".join(fault.text or "Your last step went wrong." for fault in found)
