"""The judge of going round in circles."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode, text_of
from perstep.judges.attempts import step_key
from perstep.judges.finding import FAULT, Found, finding, quote


def loops(episodes: list[Episode], *, repeats: Annotated[int, Field(ge=2)] = 3) -> Iterator[Found]:
    """Mark every repeat of an action that was taken `repeats` times or more with the same result.

    Other steps may lie between, so a cycle of any length is found. Where nothing is observed, the
    result is the next action.
    """
    for episode in episodes:
        alike: dict[tuple[str | None, ...], list[int]] = {}
        did = [step_key(step) for step in episode.steps]
        for index, step in enumerate(episode.steps):
            if did[index] and not step.continues:
                result = text_of(step.observation) or step.state or did[index : index + 2][-1]
                alike.setdefault((did[index], step.agent, step.state, result), []).append(index)
        for (action, *_), places in alike.items():
            if len(places) >= repeats:
                why = f"The same action was taken {len(places)} times, with the same result."
                for index in places[1:]:
                    yield episode.steps[index], finding(FAULT, "loop", why, quote(action))
