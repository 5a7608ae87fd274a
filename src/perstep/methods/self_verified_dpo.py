"""Self-correcting step preferences: the policy criticises its own steps."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from perstep import Episode
from perstep.core import played
from perstep.credit import NonNegative
from perstep.judges import Found, critique

if TYPE_CHECKING:
    from perstep.engine import Engine


async def self_verified(
    episodes: list[Episode], engine: "Engine", *, outcome_weight: NonNegative = 1.0
) -> AsyncIterator[Found]:
    """Have the model in training criticise each step. An ending adds outcome_weight (±1) to it."""
    from perstep.models import LocalModel

    ended = {id(e.steps[-1]): 2 * e.success - 1 for e in played(episodes) if e.success is not None}
    for step, said in await critique(episodes, LocalModel(engine), judge_tokens=64):
        if said.score is not None:
            said.score += outcome_weight * ended.get(id(step), 0)
        yield step, said
