"""Letting credit and reward models see earlier updates. The policy never learns from those."""

from typing import Annotated, Any

from pydantic import Field

from perstep.core.episode import Episode
from perstep.rollout.plan import Plan

_MARK = "recalled"
_BULKY: dict[str, Any] = {"steps": {"__all__": {"tokens"}}}


def recall(plan: Plan, *, recall: Annotated[int, Field(ge=0)] = 4) -> list[Episode]:
    """Play as planned, and add what was played in the last `recall` updates, without its tokens."""
    played, past = plan.play(), plan.memory.get(_MARK, [])
    latest = [e.model_dump(mode="json", exclude_defaults=True, exclude=_BULKY) for e in played]
    plan.memory[_MARK] = [*past, latest][-recall:] if recall else []
    records = (record for update in past for record in update)
    marked = (record | {"meta": record.get("meta", {}) | {_MARK: True}} for record in records)
    return played + list(map(Episode.model_validate, marked))


def forget(episodes: list[Episode]) -> list[Episode]:
    """Drop the episodes that `recall` added."""
    return [episode for episode in episodes if _MARK not in episode.meta]
