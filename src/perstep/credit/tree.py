"""Estimators that back values up a tree of branching rollouts."""

import numpy as np

from perstep.core.arrays import Floats
from perstep.credit.batch import Batch
from perstep.credit.nodes import Tree
from perstep.credit.operations import normalise, total
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import read_turn_scores


@without_outcomes
def tl_grpo(batch: Batch, *, signal: str | None = None, missing: float | None = None) -> Credit:
    """A = (r - mean r) / (sd r + eps) among the candidates drawn from one history.

    Our reading of TL-GRPO. Later turns play no part, so open candidates count like the rest.
    """
    batch, score, _, _ = read_turn_scores(batch.whole(), signal, missing)
    tree = Tree(batch)
    return among_siblings(tree, tree.of_originals(score))


def among_siblings(tree: Tree, value: Floats) -> Credit:
    """Return the credit from comparing each step's value with its siblings'."""
    is_step = np.isin(np.arange(len(value)), tree.node)
    advantages = normalise(np.where(is_step, value, 0.0), tree.siblings, is_step, scale=True)
    compared = total(is_step.astype(np.float64), tree.siblings) > 1
    return Credit(tree.batch, advantages[tree.node], compared[tree.node])
