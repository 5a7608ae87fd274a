"""ReSpect: learning from what users said next, with nobody asked for a rating."""

from collections.abc import AsyncIterator

from perstep import Episode, Model
from perstep.judges import Found, reaction


async def retrospection(episodes: list[Episode], chat: Model) -> AsyncIterator[Found]:
    """`reaction`, rounded to 1, 0 or -1, so that a faint lean is neither praise nor blame."""
    for step, found in await reaction(episodes, chat):
        score = None if found.score is None else float(round(found.score))
        yield step, found.model_copy(update={"score": score})
