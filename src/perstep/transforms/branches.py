"""Live transforms that grow each group into a tree, by adding branches to it."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode
from perstep.core.groups import groups
from perstep.core.settings import Count
from perstep.rollout import branch_points
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts


def by_entropy(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    rounds: Count = 2,
    width: Count = 6,
    sibling_penalty: Annotated[float, Field(ge=0)] = 0.05,
) -> list[Episode]:
    """In each round, add a branch after each of a tree's `width` most uncertain turns. AT2PO."""
    choose = partial(branch_points.after_uncertain, width=width, penalty=sibling_penalty)
    for _ in range(rounds):
        episodes = grow(episodes, rollouts, choose)
    return episodes


def at_uncertain_turns(
    episodes: list[Episode], rollouts: Rollouts, *, width: Count = 2, branches: Count = 3
) -> list[Episode]:
    """Redo each episode's `width` most uncertain turns, `branches` times each. FR3E."""
    return grow(episodes, rollouts, partial(branch_points.before_uncertain, width=width), branches)


def after_failures(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    rounds: Count = 2,
    width: Count = 2,
    branches: Count = 3,
    passing: float = 1.0,
) -> list[Episode]:
    """Give failed attempts more retries, a turn at a time, pruned to the best `width`. MURPHY."""
    for turn in range(rounds):
        choose = partial(branch_points.after_failed, turn=turn, width=width, passing=passing)
        episodes = grow(episodes, rollouts, choose, branches)
    return episodes


def at_errors(episodes: list[Episode], rollouts: Rollouts, *, branches: Count = 3) -> list[Episode]:
    """Redo each unsuccessful episode from its first bad step."""
    return grow(episodes, rollouts, branch_points.before_first_error, branches)


def at_every_turn(
    episodes: list[Episode], rollouts: Rollouts, *, width: Count = 2, branches: Count = 1
) -> list[Episode]:
    """Fork `width` episodes of each group at every turn, and play the forks out. PORTool."""
    return grow(episodes, rollouts, partial(branch_points.before_each_turn, width=width), branches)


def candidates(
    episodes: list[Episode], rollouts: Rollouts, *, branches: Count = 3
) -> list[Episode]:
    """Try `branches` other actions beside every step, and play none of them further. TL-GRPO."""
    return grow(episodes, rollouts, branch_points.single_steps, branches)


def grow(
    episodes: list[Episode],
    rollouts: Rollouts,
    choose: Callable[[list[Episode]], list[Branch]],
    branches: int = 1,
) -> list[Episode]:
    """Add `branches` branches at each point that `choose` picks among a group's sound episodes."""
    sound = [episode for episode in episodes if episode.steps and episode.status != "failed"]
    chosen = [point for group in groups(sound) for point in choose(group) for _ in range(branches)]
    return episodes + rollouts.branch(chosen, f"b{len(episodes)}")  # a new label for each round
