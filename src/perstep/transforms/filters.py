"""Choosing which episodes are learned from. The given episodes are never changed."""

from collections.abc import Callable
from typing import Literal

from perstep.core.comments import notes
from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError
from perstep.core.grouping import groups, is_informative
from perstep.core.ratings import is_success
from perstep.core.steps import Names
from perstep.transforms.rules import Rule, function_of, holds, warn_if_absent


def filter_by(
    episodes: list[Episode],
    *,
    where: Rule,
    unit: Literal["step", "episode", "group"] = "episode",
    action: Literal["drop", "mask"] | None = None,
) -> list[Episode]:
    """Keep the steps, episodes or groups for which the rule `where` holds.

    The others are dropped, or masked: they then stay in the baseline and the context, and nothing
    is learned from them. A step can only be masked. The default for the other units is to drop.
    """
    passes = function_of(where)
    warn_if_absent(where, episodes, of_steps=unit == "step")
    if unit == "step":
        if action == "drop":
            raise InputError("a step cannot be dropped from its episode: use action = 'mask'")
        return [_masked(episode, lambda step: holds(passes(step))) for episode in episodes]
    if unit == "group":
        kept = {id(e) for group in groups(episodes) if holds(passes(group)) for e in group}
    else:
        kept = {id(episode) for episode in episodes if holds(passes(episode))}
    if action == "mask":
        return [e if id(e) in kept else _masked(e, lambda _: False) for e in episodes]
    return [episode for episode in episodes if id(episode) in kept]


def _masked(episode: Episode, keeps: Callable[[Step], bool]) -> Episode:
    steps = [s if keeps(s) else s.model_copy(update={"train": False}) for s in episode.steps]
    return episode.model_copy(update={"steps": steps})


def informative(episodes: list[Episode]) -> list[Episode]:
    """Drop the groups whose returns are all equal. Yu et al. 2025, DAPO."""
    return filter_by(episodes, where=is_informative, unit="group")


def mask_truncated(episodes: list[Episode]) -> list[Episode]:
    """Learn nothing from episodes that a limit ended. They stay in the baseline. Mini-o3."""
    return filter_by(episodes, where=lambda episode: episode.status != "truncated", action="mask")


def successful(episodes: list[Episode]) -> list[Episode]:
    """Drop the episodes that broke, or are known not to have succeeded."""
    return filter_by(episodes, where=lambda e: e.status != "failed" and is_success(e) is not False)


def unsuccessful(episodes: list[Episode]) -> list[Episode]:
    """Keep the episodes that ended and are not known to have succeeded."""
    return filter_by(episodes, where=lambda e: e.status in ("done", "truncated") and not e.success)


def commented(episodes: list[Episode], *, comments: Names = ()) -> list[Episode]:
    """Keep the episodes that have words on some step."""
    return filter_by(episodes, where=lambda episode: any(notes(episode, comments)))
