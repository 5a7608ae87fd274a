"""Credit from what each kind of move does to the return, across tasks and recent updates."""

from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from perstep.core.arrays import Floats
from perstep.credit.batch import Batch, Pool, number
from perstep.credit.graph import OBSERVATION_TRUST, graph_credit, trust_by_step
from perstep.credit.moves import moves
from perstep.credit.operations import Fraction, NonNegative, denoise, mean
from perstep.credit.regression import pooled_ridge
from perstep.credit.result import Credit
from perstep.credit.states import StateKey

UPDATES, STEPS = 8, 50_000  # the most that is remembered
MOST_MOVES = 1000  # only the commonest moves get an effect
_MEMORY = "moves"

_Record: TypeAlias = dict[str, list[Any]]
"""One update's columns of `_Steps`, as plain data."""


class _Steps(NamedTuple):
    """The steps of several updates, one a row. Only a `move` is the same from update to update."""

    group: Pool
    episode: Pool
    situation: Pool
    move: Pool
    reward: Floats


def auto(
    batch: Batch,
    memory: dict[str, Any] | None = None,
    *,
    gamma: Fraction = 1.0,
    trust: Fraction | None = None,
    smoothing: NonNegative = 1.0,
    share: bool = False,
    state_key: StateKey = None,
) -> Credit:
    """A = the move's effect + weight `graph`(the rewards less all effects).

    A move is a kind of action in a kind of situation, and recurs where whole states never do. Its
    effect on the return is fitted over all tasks, and in training over the last few updates too.
    With the effects taken out, a step no longer gets the credit for what its neighbours did.

    The weight is 1 - explained 3 / (n² + 3), for a state that n episodes visited. It falls where
    the effects explain much of the returns' variance and the graph has little to compare. The
    trust in a mere observation falls too. Where the effects explain nothing, this is `graph`.
    """
    batch = batch.keyed(state_key)
    whole = batch.whole()
    records = [*(memory or {}).get(_MEMORY, []), _record(whole)]
    if memory is not None:
        memory[_MEMORY] = _latest(records)
    effects, explained = _effects(_joined(records))
    effects = effects[-len(whole) :]
    usual = trust_by_step(batch, OBSERVATION_TRUST * (1 - explained))
    rest = graph_credit(
        batch.less(effects), gamma, usual if trust is None else trust, smoothing, share
    )
    weight = 1 - explained * 3 / (batch.visitors(batch.state) ** 2 + 3)
    recurs = whole.visitors(np.array(records[-1]["situation"]))[whole.own] > 1
    compared = recurs | (batch.visitors(batch.state) > 1)
    return Credit(batch, effects[whole.own] + weight * rest.advantages, compared)


def _effects(steps: _Steps) -> tuple[Floats, float]:
    """Return each step's effect, and the share of the variance within groups that they explain.

    A move's effect on its own step's reward is fitted first, since every step is a sample of that.
    What is left of the return is fitted by episode. So the data say how far an effect reaches. The
    first fit leaves out last steps, whose reward holds the outcome and says only that they ended.
    """
    from scipy.sparse import coo_array  # slow to import

    rows, ones = np.arange(len(steps.move)), np.ones(len(steps.move))
    taken = coo_array((ones, (rows, steps.move))).tocsr()[:, _informative(steps)]
    by_episode = coo_array((ones, (steps.episode, rows))).tocsr()
    is_last = np.diff(steps.episode, append=-1) != 0
    group = steps.group[is_last]

    early = np.flatnonzero(~is_last)
    at_once = taken @ pooled_ridge(taken[early], steps.reward[early], steps.situation[early])
    left = by_episode @ (steps.reward - at_once)
    worth = at_once + taken @ pooled_ridge(by_episode @ taken, left, group)

    spread, unexplained = (
        _squares(by_episode @ x, group) for x in (steps.reward, steps.reward - worth)
    )
    effects = denoise(worth - mean(worth, steps.situation), np.abs(worth))
    return effects, max(0.0, 1 - unexplained / spread) if spread else 0.0


def _informative(steps: _Steps) -> Pool:
    """Return the commonest moves that recur, and whose situation has seen another move too."""
    visits, uses = np.bincount(steps.situation), np.bincount(steps.move)
    in_update = _numbered(steps.situation, steps.move)
    has_rival = np.bincount(in_update)[in_update] < visits[steps.situation]
    usable = np.flatnonzero((uses > 1) & (np.bincount(steps.move, has_rival) > 0))
    return usable[np.argsort(-uses[usable], kind="stable")[:MOST_MOVES]]


def _squares(x: Floats, pool: Pool) -> float:
    return float(np.square(denoise(x - mean(x, pool), np.abs(x))).sum())


def _record(batch: Batch) -> _Record:
    made = [move for episode in batch.episodes for move in moves(episode)]
    groups = number(i if e.group is None else e.group for i, e in enumerate(batch.episodes))
    return {
        "group": groups[batch.episode].tolist(),
        "episode": batch.episode.tolist(),
        "situation": number(move.situation for move in made).tolist(),
        "move": [move.action for move in made],
        "reward": batch.reward.tolist(),
    }


def _latest(records: list[_Record]) -> list[_Record]:
    newest_first = records[::-1][:UPDATES]
    totals = accumulate(len(record["move"]) for record in newest_first)
    return [own for own, total in zip(newest_first, totals, strict=True) if total <= STEPS][::-1]


def _joined(records: list[_Record]) -> _Steps:
    update = np.repeat(np.arange(len(records)), [len(record["move"]) for record in records])
    column = {name: np.concatenate([own[name] for own in records]) for name in _Steps._fields}
    return _Steps(
        group=_numbered(update, column["group"]),
        episode=_numbered(update, column["episode"]),
        situation=_numbered(update, column["situation"]),
        move=np.unique(column["move"], return_inverse=True)[1],
        reward=column["reward"],
    )


def _numbered(outer: Pool, inner: Pool) -> Pool:
    """Number the pairs, in order."""
    return np.unique(outer * (inner.max() + 1) + inner, return_inverse=True)[1]
