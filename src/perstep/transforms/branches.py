"""Growing each group into a tree, by playing on from some of its steps."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Annotated

from pydantic import AfterValidator

from perstep.core.episode import Episode
from perstep.core.errors import InputError, unknown
from perstep.core.grouping import groups, played
from perstep.core.settings import Count
from perstep.rollout.branch_points import (
    before_each_turn,
    before_first_error,
    before_uncertain,
    single_steps,
)
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts
from perstep.transforms.rules import Rule, function_of

_POINTS: dict[str, Callable[[Sequence[Episode]], list[Branch]]] = {
    "errors": before_first_error,
    "every_turn": lambda group: before_each_turn(group, len(group)),
    "uncertain_turns": partial(before_uncertain, width=1),
}


def _known_point(at: Rule) -> Rule:
    if isinstance(at, str) and ":" not in at and at not in _POINTS:
        raise unknown("place to branch at", at, _POINTS, "Name your own as file.py:name.")
    return at


def add_branches(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    at: Annotated[Rule, AfterValidator(_known_point)],
    branches: Count = 1,
    hint: str | None = None,
) -> list[Episode]:
    """Add `branches` branches at each point that the rule `at` picks among a group's episodes.

    `at` is a function from a group to a list of `Branch`, or one of `errors`, `every_turn` and
    `uncertain_turns`. The first new step is shown the `hint`, unless its point has advice.
    """
    _known_point(at)
    choose = function_of(_POINTS.get(at, at) if isinstance(at, str) else at)
    points = [point for group in groups(played(episodes)) for point in _checked(choose(group))]
    hinted = [p._replace(advice=p.advice or hint) for p in points for _ in range(branches)]
    return episodes + rollouts.branch(hinted, f"b{len(episodes)}")  # a new label for each round


def _checked(points: object) -> list[Branch]:
    if isinstance(points, Iterable):
        found = list(points)
        if all(isinstance(point, Branch) for point in found):
            return found
    raise InputError(f"the rule `at` must return a list of perstep.Branch, not {points!r:.60}")


def at_errors(episodes: list[Episode], rollouts: Rollouts, *, branches: Count = 3) -> list[Episode]:
    """Redo each unsuccessful episode from its first bad step."""
    return add_branches(episodes, rollouts, at=before_first_error, branches=branches)


def at_every_turn(
    episodes: list[Episode], rollouts: Rollouts, *, width: Count = 2, branches: Count = 1
) -> list[Episode]:
    """Fork `width` episodes of each group at every turn, and play the forks out. PORTool."""
    return add_branches(
        episodes, rollouts, at=partial(before_each_turn, width=width), branches=branches
    )


def candidates(
    episodes: list[Episode], rollouts: Rollouts, *, branches: Count = 3
) -> list[Episode]:
    """Try `branches` other actions beside every step, and play none of them further. TL-GRPO."""
    return add_branches(episodes, rollouts, at=single_steps, branches=branches)
