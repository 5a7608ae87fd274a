"""Estimators over a judge's verdicts: right and wrong steps, accuracies, preferred episodes."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from perstep.core import steps
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.credit.batch import Batch, number
from perstep.credit.operations import (
    Fraction,
    NonNegative,
    among_episodes,
    mean,
    members,
    normalise,
    total,
)
from perstep.credit.relative import as_grpo
from perstep.credit.result import Credit, without_outcomes
from perstep.credit.signals import column, complete, read_potential, read_signal
from perstep.credit.turns import PoolName, compare_returns

_Match = tuple[int, int, float]  # two episodes, and the first one's share of the win


def tp_grpo(
    batch: Batch,
    *,
    step_weight: float = 1.0,
    use_std: bool = True,
    signal: str | None = None,
    missing: float | None = 0.0,
) -> Credit:
    """A = z(R) + step_weight (1 - accuracy) (v - the mean v of the group's thoughts) / n.

    Our reading of TP-GRPO. A thought is a run of n steps with one verdict v, the signal's sign, so
    cutting it into more steps earns nothing. Verdicts count for less as the group's accuracy rises.
    """
    batch, x, _, _ = read_signal(batch.whole(), signal, missing, usual=("label",))
    verdict = np.sign(x)
    opens = (
        batch.first | (np.diff(verdict, prepend=0) != 0) | (np.diff(batch.agent, prepend=0) != 0)
    )
    size = total(np.ones(len(batch)), np.cumsum(opens))
    accuracy = mean(batch.success.astype(np.float64), batch.group, batch.once(batch.group))
    step_term = (1 - accuracy) * normalise(verdict, batch.group, opens & batch.own) / size
    episode_term = among_episodes(batch.score, batch, scale=use_std)
    return Credit(batch, episode_term + step_weight * step_term, batch.has_peer)


def vsrm(
    batch: Batch,
    *,
    gamma: Fraction = 0.7,
    pool: PoolName = "batch",
    use_std: bool = True,
    signal: str | None = None,
) -> Credit:
    """r_t gains the step's rise in accuracy, had it to answer now; A = z(the discounted return).

    Our reading of VSRM. With no discount the rises would cancel in a return.
    """
    (batch, _, _, reward), _ = read_potential(batch, signal, usual=("accuracy",), on_last=False)
    return compare_returns(batch, reward, gamma, pool, use_std)


@without_outcomes
def mosaic(
    batch: Batch,
    *,
    form_weight: NonNegative = 0.5,
    use_std: bool = True,
    signal: str = "preference",
) -> Credit:
    """R = the share of its comparisons won + form_weight x its steps' mean score from `outline`.

    Our reading of MOSAIC. A comparison is feedback on one of the two episodes, whose score is its
    share of the win and whose `meta["against"]` is the other's id. A tie is half a win. A log with
    no comparisons has each pair in a group compared by return.
    """
    episodes = batch.episodes
    if any(f.source == signal for episode in episodes for f in episode.feedback):
        matches = _judged(episodes, signal)
    else:
        log.warning("No episode has feedback from %r, so returns decide who wins.", signal)
        matches = _by_return(episodes)
    shares: list[list[float]] = [[] for _ in episodes]
    for first, second, share in matches:
        shares[first].append(share)
        shares[second].append(1 - share)
    won = batch.spread(fmean(own) if own else np.nan for own in shares)
    batch, won = complete(batch, won, "a comparison with another of their group")
    form = mean(column(batch, lambda step: steps.signal(step, "outline") or 0.0), batch.episode)
    worth = won + form_weight * form
    return as_grpo(batch, worth, use_std)


def _judged(episodes: Sequence[Episode], source: str) -> Iterator[_Match]:
    """A comparison with an episode that is not here, such as a failed one, is passed over."""
    places = {(e.group, e.id): i for i, e in enumerate(episodes)}
    for first, episode in enumerate(episodes):
        for given in (f for f in episode.feedback if f.source == source and f.score is not None):
            if given.meta.get("against") is None or not 0 <= (share := given.score or 0.0) <= 1:
                raise InputError(
                    f"episode {episode.id}: feedback from {source!r} needs a score from 0 to 1, "
                    "and the other episode's id as meta['against']"
                )
            if (second := places.get((episode.group, str(given.meta["against"])))) is not None:
                yield first, second, share


def _by_return(episodes: Sequence[Episode]) -> Iterator[_Match]:
    scores = [episode.score for episode in episodes]
    groups = number(i if e.group is None else e.group for i, e in enumerate(episodes))
    for group in members(groups):
        for first, second in combinations(group.tolist(), 2):
            if (a := scores[first]) is not None and (b := scores[second]) is not None:
                yield first, second, (1 + (a > b) - (a < b)) / 2
