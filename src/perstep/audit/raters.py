"""How well the people who rated a log agree with each other."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import combinations
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import BaseModel

from perstep.audit.labels import estimate
from perstep.core.episode import Episode, Step
from perstep.core.opinions import opinions_of
from perstep.evaluate.labels import kappa
from perstep.evaluate.success import task_of

Unit: TypeAlias = Literal["step", "episode"]
_Shared: TypeAlias = tuple[str, int, int]  # a task, and each of two raters' votes


class Votes(NamedTuple):
    """Each rater's vote on one step or episode: 1 for good, 0 for neutral and -1 for bad."""

    task: str
    unit: Unit
    by_rater: Mapping[str, int | None]


class Pair(BaseModel):
    """Two raters, on the `shared` steps or episodes that both rated.

    Kappa leaves out what either called neutral. It is None unless each gave both good and bad.
    """

    raters: tuple[str, str]
    unit: Unit
    shared: int
    agreed: int
    kappa: float | None
    kappa_interval: tuple[float, float] | None


def votes_in(episodes: Iterable[Episode]) -> Iterator[Votes]:
    """Yield the votes on each step and each episode that has any."""
    for place, episode in enumerate(episodes):
        subjects: list[Step | Episode] = [*episode.steps, episode]
        for subject in subjects:
            if by_rater := {opinion.rater: opinion.vote for opinion in opinions_of(subject)}:
                unit: Unit = "episode" if subject is episode else "step"
                yield Votes(task_of(episode, place), unit, by_rater)


def agreement(votes: Iterable[Votes]) -> list[Pair]:
    """Compare every two raters who rated the same thing, on steps and then on episodes."""
    shared: dict[tuple[Unit, str, str], list[_Shared]] = defaultdict(list)
    for task, unit, by_rater in votes:
        given = sorted((rater, vote) for rater, vote in by_rater.items() if vote is not None)
        for (first, ours), (second, theirs) in combinations(given, 2):
            shared[unit, first, second].append((task, ours, theirs))
    order = sorted(shared, key=lambda key: (key[0] != "step", key))
    return [_pair(*key, tuple(shared[key])) for key in order]


@lru_cache(maxsize=256)  # the viewer asks again after each rating
def _pair(unit: Unit, first: str, second: str, shared: tuple[_Shared, ...]) -> Pair:
    signed = [item for item in shared if item[1] and item[2]]
    ours = np.array([vote > 0 for _, vote, _ in signed])
    theirs = np.array([vote > 0 for _, _, vote in signed])
    value = ends = None
    if len(set(ours)) == len(set(theirs)) == 2:
        numbers = {task: n for n, task in enumerate(dict.fromkeys(item[0] for item in signed))}
        task_index = np.array([numbers[item[0]] for item in signed])
        value, ends = estimate(partial(kappa, ours, theirs), task_index, len(numbers))
    return Pair(
        raters=(first, second),
        unit=unit,
        shared=len(shared),
        agreed=sum(a == b for _, a, b in shared),
        kappa=value,
        kappa_interval=ends,
    )
