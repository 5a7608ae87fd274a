"""HELiX: act on what all hypotheses that fit the feedback agree on, or else explore."""

from collections.abc import Sequence
from statistics import fmean

from perstep.core.episode import Episode
from perstep.core.prompts import prompt_text
from perstep.core.settings import Count
from perstep.judges.llm.render import Block
from perstep.search.core import Search
from perstep.search.moves import ask_about, distinct, next_turn, together

_GRADES = tuple("0123456789")


async def helix(search: Search, *, width: Count = 3) -> Episode:
    """At each turn, draw `width` hypotheses and an action under each, and grade every pair.

    An action is graded without what came of it.
    """
    node = search.root
    while node.status == "open":
        held: list[Block] = []
        for _ in range(width):
            question = "".join(map(str, held)) + prompt_text("helix.suppose")
            held.append(Block("hypothesis", await ask_about(search, node, question)))
        tries = distinct(await together(next_turn(search, node, h.text) for h in held))
        rows = await together(_grades(search, node, h, tries) for h in held if tries[1:])
        node = tries[decide([row for row in rows if row])]
    return node


def decide(table: Sequence[Sequence[float]]) -> int:
    """Return the action (a column) that is best under every hypothesis (a row), if one is.

    Otherwise return the one with the highest grade of all. Between equal grades, it is the one
    that stands furthest above the rest of its row. With no row, it is the first.
    """
    cells = [(row, action) for row in table for action in range(len(row))]
    agreed = [(row, a) for row, a in cells if all(other[a] == max(other) for other in table)]
    hopes = [(row[a], row[a] - fmean(row), -a) for row, a in agreed or cells]
    return -max(hopes)[2] if hopes else 0


async def _grades(
    search: Search, node: Episode, hypothesis: Block, tries: Sequence[Episode]
) -> list[float] | None:
    """A hypothesis has no say unless all of its grades can be read."""
    actions = ("".join(step.text for step in one.steps[len(node.steps) :]) for one in tries)
    questions = (
        f"{hypothesis}{Block('next', action)}{prompt_text('helix.grade')}" for action in actions
    )
    grades = await together(ask_about(search, node, question, _GRADES) for question in questions)
    return list(map(float, grades)) if set(grades) <= set(_GRADES) else None
