"""AT2PO: a tree that grows at uncertain turns, with values weighted by entropy."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from perstep import Branch, Episode, Step
from perstep.core import Count
from perstep.core import signal as signal_of
from perstep.credit import Batch, Credit, Tree, column, complete, denoise, normalise, softmax
from perstep.rollout import Rollouts, best_first, numbered_steps, origin, uncertainty
from perstep.transforms import add_branches


def at2po(
    batch: Batch,
    *,
    value_mode: Literal["child_softmax", "child_mean", "leaf_mean"] = "child_softmax",
    adv_mode: Literal["node_value", "diff_parent", "diff_global", "diff_localglobal"] = (
        "node_value"
    ),
) -> Credit:
    """A leaf is worth its standardised return, and a turn its children's mean by softmax(entropy).

    AT²PO. `adv_mode` subtracts nothing, the parent's value, the root's, or each in turn. If no
    step has an entropy, children weigh the same.
    """
    batch = batch.whole()
    entropy = column(batch, _entropy)
    if value_mode != "child_softmax" or np.isnan(entropy).all():
        entropy = np.zeros(len(batch))
    batch, entropy = complete(batch, entropy, "an entropy or log-probs on some step")
    tree = Tree(batch)
    counted = batch.once(batch.group)
    leaves = tree.of_ends(normalise(batch.score, batch.group, counted, scale=True, ddof=0))
    if value_mode == "leaf_mean":
        ones = np.ones(len(leaves))
        value = tree.backup(leaves, ones) / tree.backup(tree.of_ends(np.ones(len(batch))), ones)
    else:
        value = tree.backup(leaves, softmax(tree.of_steps(entropy), tree.children))
    local, overall = value - value[tree.parent], value - value[tree.root]
    advantages = {
        "node_value": value,
        "diff_parent": local,
        "diff_global": overall,
        "diff_localglobal": local + overall,
    }[adv_mode]
    return Credit(batch, denoise(advantages, np.ones(len(value)))[tree.node], batch.has_peer)


def _entropy(step: Step) -> float | None:
    """Return the signal `entropy`, or else the mean negative log-prob of the sampled tokens."""
    given = signal_of(step, "entropy")
    if given is None and step.tokens and step.tokens.logprobs:
        return -float(np.mean(step.tokens.logprobs))
    return given


def by_entropy(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    rounds: Count = 2,
    width: Count = 6,
    sibling_penalty: Annotated[float, Field(ge=0)] = 0.05,
) -> list[Episode]:
    """In each round, add a branch after each of a tree's `width` most uncertain turns. AT2PO."""
    choose = partial(after_uncertain, width=width, penalty=sibling_penalty)
    for _ in range(rounds):
        episodes = add_branches(episodes, rollouts, at=choose)
    return episodes


def after_uncertain(group: Sequence[Episode], width: int, penalty: float) -> list[Branch]:
    """Go on after the `width` turns with the highest H - penalty * siblings. AT2PO.

    A last turn has nothing after it. Too few turns are used several times, and with none at all
    the task is played again from its start.
    """
    by_id = {episode.id: episode for episode in group}

    def fork(episode: Episode, index: int) -> tuple[str | None, int]:
        return origin(episode, index, by_id).id if index else None, index

    children = Counter(fork(e, i) for e in group for i, _ in numbered_steps(e))
    scored = [
        (uncertainty(step) - penalty * (children[fork(e, i)] - 1), Branch(e, i + 1))
        for e in group
        for i, step in numbered_steps(e)
        if i + 1 < len(e.steps)
    ]
    return list(islice(cycle(best_first(scored) or [Branch(group[0], 0)]), width))
