"""Estimators that back values up a tree of branching rollouts."""

from typing import Literal

import numpy as np

from perstep.core import steps
from perstep.core.episode import Step
from perstep.credit.batch import Batch, Floats
from perstep.credit.nodes import Tree
from perstep.credit.operations import (
    Fraction,
    among_episodes,
    denoise,
    discount,
    mean,
    normalise,
    softmax,
    total,
)
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import column, complete, has_turn_scores, read_signal, read_turn_scores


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
    return _among_siblings(tree, tree.best(tree.of_originals(reward, elsewhere=-np.inf)))


@without_outcomes
def tl_grpo(batch: Batch, *, signal: str | None = None, missing: float | None = None) -> Credit:
    """A = (r - mean r) / (sd r + eps) among the candidates drawn from one history.

    Our reading of TL-GRPO. Later turns play no part, so open candidates count like the rest.
    """
    batch, score, _, _ = read_turn_scores(batch.whole(), signal, missing)
    tree = Tree(batch)
    return _among_siblings(tree, tree.of_originals(score))


def portool(
    batch: Batch, *, gamma: Fraction = 0.95, step_weight: float = 1.0, error_penalty: float = 0.25
) -> Credit:
    """A = the mean z(R; the group) of the episodes through a step + step_weight z(Q; siblings).

    Our reading of PORTool. Q is those episodes' mean discounted return from the step, less
    `error_penalty` if one of its own calls failed.
    """
    tree = Tree(batch)
    batch = tree.batch
    failed = column(batch, lambda step: bool(steps.errors(step)))
    worth = tree.of_steps(discount(batch.reward, gamma, batch) - error_penalty * failed)
    episode_term = denoise(mean(among_episodes(batch.score, batch), tree.node), np.ones(len(batch)))
    step_term = _among_siblings(tree, worth).advantages
    return Credit(batch, episode_term + step_weight * step_term, batch.has_peer)


def fr3e(batch: Batch) -> Credit:
    """A = V(the step) - V(the last fork before it), V the mean return of the episodes through it.

    Our reading of FR3E: the steps between two forks share the change in value between them.
    """
    tree = Tree(batch)
    batch = tree.batch
    value = tree.of_steps(batch.score)
    roots = tree.root[tree.node]
    value[roots] = mean(batch.score, roots, batch.first)
    start = value[tree.last_fork()]
    return Credit(batch, denoise(value - start, np.abs(start))[tree.node], batch.has_peer)


def _among_siblings(tree: Tree, value: Floats) -> Credit:
    is_step = np.isin(np.arange(len(value)), tree.node)
    advantages = normalise(np.where(is_step, value, 0.0), tree.siblings, is_step, scale=True)
    compared = total(is_step.astype(np.float64), tree.siblings) > 1
    return Credit(tree.batch, advantages[tree.node], compared[tree.node])


def _entropy(step: Step) -> float | None:
    """Return the signal `entropy`, or else the mean negative log-prob of the sampled tokens."""
    given = steps.signal(step, "entropy")
    if given is None and step.tokens and step.tokens.logprobs:
        return -float(np.mean(step.tokens.logprobs))
    return given
