"""MURPHY: retries of failed attempts, whose rewards flow back."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from perstep import Branch, Episode, Step
from perstep.core import Count, signal
from perstep.credit import (
    Batch,
    Credit,
    Tree,
    among_siblings,
    has_turn_scores,
    read_signal,
    read_turn_scores,
    without_outcomes,
)
from perstep.rollout import Rollouts, best_first, numbered_steps
from perstep.transforms import add_branches


@without_outcomes
def murphy(batch: Batch, *, signal: str | None = None, missing: float | None = None) -> Credit:
    """An attempt is worth the best reward at or below it, standardised among its siblings.

    Our reading of MURPHY. A pruned attempt is worth its own reward.
    """
    if signal is None and has_turn_scores(batch):
        batch, reward, _, _ = read_turn_scores(batch.whole(), signal, missing)
    else:
        batch, _, _, reward = read_signal(batch.whole(), signal, missing)
    tree = Tree(batch)
    return among_siblings(tree, tree.best(tree.of_originals(reward, elsewhere=-np.inf)))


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
        choose = partial(after_failed, turn=turn, width=width, passing=passing)
        episodes = add_branches(episodes, rollouts, at=choose, branches=branches)
    return episodes


def after_failed(group: Sequence[Episode], turn: int, width: int, passing: float) -> list[Branch]:
    """Go on after the `width` best of the attempts at `turn` that fell short and were retried."""
    failed = [
        (_turn_score(step), Branch(e, turn + 1))
        for e in group
        for i, step in numbered_steps(e)
        if i == turn and i + 1 < len(e.steps) and _turn_score(step) < passing
    ]
    return best_first(failed)[:width]


def _turn_score(step: Step) -> float:
    score = signal(step, "turn_score")
    return step.reward if score is None else score
