"""Reflect and rewrite, with a pool of the candidates that are best at something."""

import numpy as np

from perstep.evaluate.intervals import Floats, Ints
from perstep.judges.llm.evidence import failures, traces
from perstep.optimize.study import Study


def gepa(study: Study) -> None:
    """Rewrite a parent from a few traces, and keep the child if it beats it on those. GEPA."""
    study.validate(study.original)
    while True:
        weights = pareto_weights(np.array([candidate.scores for candidate in study.pool]))
        parent = study.pool[study.rng.choice(len(weights), p=weights / weights.sum())]
        played = study.play(parent.guidance, tasks := study.batch())
        if failures(played):
            child = study.rewriter.rewrite(parent.guidance, played, traces(played))
            if child and study.improves(child, tasks, played):
                study.validate(child, parent)


def pareto_weights(scores: Floats) -> Ints:
    """Count the tasks (columns) on which each candidate (row) is among the best.

    From the lowest mean up, a candidate is left out if another that remains is among the best
    wherever it is. GEPA.
    """
    leads = scores == scores.max(axis=0)
    for row in np.argsort(scores.mean(axis=1), kind="stable"):
        if (leads[:, leads[row]].sum(axis=0) > 1).all():
            leads[row] = False
    return np.asarray(leads.sum(axis=1))
