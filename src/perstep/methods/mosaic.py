"""MOSAIC: rewards from pairwise comparisons of episodes."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from perstep import Episode, InputError
from perstep.core import log
from perstep.core import signal as signal_of
from perstep.credit import (
    Batch,
    NonNegative,
    Rewards,
    as_return,
    column,
    complete,
    mean,
    members,
    number,
    without_outcomes,
)

_Match = tuple[int, int, float]  # two episodes, and the first one's share of the win


@without_outcomes
def mosaic(
    batch: Batch,
    *,
    form_weight: NonNegative = 0.5,
    signal: str = "preference",
) -> Rewards:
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
    form = mean(column(batch, lambda step: signal_of(step, "outline") or 0.0), batch.episode)
    worth = won + form_weight * form
    return as_return(batch, worth)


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
