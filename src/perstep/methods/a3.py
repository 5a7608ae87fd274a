"""A³: credit from clusters of similar shell commands."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from perstep.core import Flags, Floats
from perstep.credit import (
    Batch,
    Credit,
    Fraction,
    NonNegative,
    Pool,
    denoise,
    discount,
    distance,
    mean,
    median,
    members,
    normalise,
    number,
    signature,
    total,
)


def a3(
    batch: Batch,
    *,
    bound: Annotated[float, Field(gt=0)] = 1.1,
    cluster_size: Annotated[int, Field(ge=1)] = 2,
    w_intent: float = 0.65,
    w_tree: float = 1.0,
    prior: NonNegative = 0.1,
    gamma: Fraction = 0.9,
    scopes: Annotated[tuple[int, ...], Field(min_length=1)] = (1, 2, 3, -1),
    tau: Fraction = 0.05,
    decay: Annotated[float, Field(gt=0, le=1)] = 0.84,
    residual: Literal["first", "step"] = "first",
) -> Credit:
    """A = bound tanh((B + w_intent I + w_tree C) / bound), each term divided by its mean size.

    B is the return's robust z-score in the group. I is that of its residual against episodes with
    similar commands, over the last so many steps for each scope (-1 is the whole episode); the
    authors read the first step's for all. C sums the margins of actions over their states' means,
    where states and actions are those whose clusters agree to within `tau`.
    """
    batch = batch.whole()
    once = batch.once(batch.group)
    labels = _clusters(batch, scopes, cluster_size)
    residuals = np.mean([normalise(batch.score, pool, leave_one_out=True) for pool in labels], 0)
    if residual == "first":
        first = total(once * residuals, batch.pool(batch.episode.tolist()))
        intent = _robust(first, batch.group, once)
    else:
        intent = _robust(residuals, batch.same_turn, np.ones_like(once))

    state, action = _merge(batch, np.array(labels).T, tau, decay)
    visits = total(np.ones(len(batch)), action)
    has_choice = visits < total(np.ones(len(batch)), state)
    support = has_choice * visits / (visits + prior + 1e-6)
    margin = mean(batch.score, action) - mean(batch.score, state)
    gain = support * denoise(margin, mean(np.abs(batch.score), state))
    evidence = discount(support, gamma, batch)
    tree = discount(gain, gamma, batch) * evidence / (evidence + prior + 1e-6)

    terms = (1.0, _robust(batch.score, batch.group, once)), (w_intent, intent), (w_tree, tree)
    blend = sum(w * x / (mean(np.abs(x), batch.agent, batch.own) + 1e-9) for w, x in terms)
    return Credit(batch, bound * np.tanh(np.divide(blend, bound)), batch.has_peer)


def _robust(x: Floats, pool: Pool, counted: Flags) -> Floats:
    """Return tanh((x - median) / max(1.4826 MAD, 0.5))."""
    centre = median(x, pool, counted)
    centred = denoise(x - centre, np.maximum(np.abs(centre), 1.0))
    spread = np.maximum(1.4826 * median(np.abs(centred), pool, counted), 0.5)
    return np.tanh(centred / (spread + 1e-6))


def _clusters(batch: Batch, scopes: Sequence[int], size: int) -> list[Pool]:
    """For each scope, cut the m steps at each turn of a group into at most m / size clusters."""
    signatures = [signature(step) for step in batch.steps]
    starts = np.arange(len(batch)) - batch.turn
    stops = np.flatnonzero(batch.last)[batch.episode] + 1

    @cache
    def joined(start: int, stop: int) -> tuple[str, ...]:
        return tuple(token for tokens in signatures[start:stop] for token in tokens)

    @cache
    def apart(a: tuple[int, int], b: tuple[int, int]) -> float:
        return distance(joined(*a), joined(*b))

    pools = []
    for scope in scopes:
        ends = np.arange(1, len(batch) + 1) if scope > 0 else stops
        begins = np.maximum(starts, ends - scope) if scope > 0 else starts
        spans = list(zip(begins.tolist(), ends.tolist(), strict=True))
        labels = np.zeros(len(batch), dtype=np.intp)
        for rows in members(batch.same_turn):
            gaps = [apart(spans[i], spans[j]) for i, j in combinations(rows.tolist(), 2)]
            labels[rows] = _link(np.array(gaps), math.ceil(len(rows) / size), "maxclust")
        pools.append(_within(batch.same_turn, labels))
    return pools


def _merge(batch: Batch, labels: Pool, tau: float, decay: float) -> tuple[Pool, Pool]:
    """Pool the steps of each turn by how their labels agreed before, then by how they do now."""
    states, actions = np.zeros((2, len(batch)), dtype=np.intp)
    for rows in members(batch.same_turn):
        turn = int(batch.turn[rows[0]])
        i, j = (rows[side] for side in np.triu_indices(len(rows), 1))
        back = np.arange(turn, -1, -1)
        differ = (labels[i[:, None] - back] != labels[j[:, None] - back]).mean(axis=2)
        weights = decay ** np.arange(turn)
        states[rows] = _link(differ[:, :-1] @ weights / (weights.sum() or 1), tau, "distance")
        actions[rows] = _link(np.where(states[i] == states[j], differ[:, -1], 2), tau, "distance")
    return _within(batch.same_turn, states), _within(batch.same_turn, actions)


def _link(gaps: Floats, limit: float, criterion: str) -> Pool:
    """Cluster by single linkage, given the distance of each pair. Ties are merged together."""
    from scipy.cluster.hierarchy import fcluster, linkage  # slow to import

    labels = fcluster(linkage(gaps, "single"), limit, criterion) if len(gaps) else [0]
    return np.asarray(labels, dtype=np.intp)


def _within(pool: Pool, labels: Pool) -> Pool:
    return number(zip(pool.tolist(), labels.tolist(), strict=True))
