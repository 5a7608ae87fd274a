"""From a prefix's chance of success to labels of steps, whatever measures that chance."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, Literal, TypeAlias

from perstep.core.episode import Episode, Feedback, Step
from perstep.judges.finding import Found
from perstep.judges.gaps import broken, unscored

Labelling: TypeAlias = Literal["hard", "soft", "first_error"]
Prefix: TypeAlias = tuple[Episode, int]
"""An episode, and how many of its steps are kept."""

Probe: TypeAlias = Callable[[Sequence[Prefix]], list[list[bool]]]
"""Prefixes to whether each rollout from them succeeded. Those that broke are left out."""

_NO_ROLLOUT = "no rollout from them, or no end of their episode, has a score"
_HOPELESS = "no rollout from the start succeeded, or a probe had no score"


def labels(
    episodes: Sequence[Episode],
    succeeded: Callable[[Episode], bool | None],
    probe: Probe,
    labelling: Labelling,
    judge: str,
) -> Iterator[Found]:
    """Label each step. The state that ends an episode needs no rollouts: it has the outcome."""

    def tried(prefixes: Sequence[Prefix]) -> list[list[bool]]:
        played = iter(probe([prefix for prefix in prefixes if not _is_end(*prefix)]))
        return [
            [won for won in [succeeded(e)] if won is not None]
            if _is_end(e, taken)
            else next(played)
            for e, taken in prefixes
        ]

    sound = [episode for episode in episodes if episode.steps and episode.status != "failed"]
    if labelling == "first_error":
        yield from _bisected(sound, tried, judge)
    else:
        yield from _every_step(sound, tried, labelling == "soft", judge)
    yield from broken(episodes, judge)


def _every_step(episodes: list[Episode], probe: Probe, soft: bool, judge: str) -> Iterator[Found]:
    """Math-Shepherd: a step is good if any rollout after it succeeds, or softly 2p - 1."""
    prefixes = [(e, taken) for e in episodes for taken in range(1, len(e.steps) + 1)]
    found = [(e.steps[n - 1], won) for (e, n), won in zip(prefixes, probe(prefixes), strict=True)]
    for step, won in found:
        if won:
            yield step, _label(2 * (fmean(won) if soft else any(won)) - 1, won)
    yield from unscored((step for step, won in found if not won), judge, _NO_ROLLOUT)


def _bisected(episodes: list[Episode], probe: Probe, judge: str) -> Iterator[Found]:
    """OmegaPRM: find the step after which no rollout succeeds, in about log2(steps) probes."""
    searches = [_Search(episode) for episode in episodes]
    while asked := [(s, taken) for s in searches if (taken := s.next_probe()) is not None]:
        results = probe([(search.episode, taken) for search, taken in asked])
        for (search, taken), won in zip(asked, results, strict=True):
            search.probed[taken] = won
    for search in searches:
        if search.is_sound():
            yield from search.labels()
    lost = (step for search in searches if not search.is_sound() for step in search.episode.steps)
    yield from unscored(lost, judge, _HOPELESS)


class _Search:
    """One episode's bisection. It probes the end, then the start, then what lies between."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.probed: dict[int, list[bool]] = {}

    def is_sound(self) -> bool:
        return all(self.probed.values()) and any(self.probed.get(0, [True]))

    def next_probe(self) -> int | None:
        end = len(self.episode.steps)
        if end not in self.probed:
            return end
        if not self.is_sound() or any(self.probed[end]):
            return None
        if 0 not in self.probed:
            return 0
        alive, dead = self._alive(), min(n for n, won in self.probed.items() if not any(won))
        return (alive + dead) // 2 if dead - alive > 1 else None

    def labels(self) -> Iterator[tuple[Step, Feedback]]:
        """Steps after the first error are unlabelled, which is not the same as wrong."""
        good = self._alive()
        for taken, step in enumerate(self.episode.steps, 1):
            score = 1.0 if taken <= good else -1.0 if taken == good + 1 else None
            yield step, _label(score, self.probed.get(taken, []) if score else [])

    def _alive(self) -> int:
        return max(taken for taken, won in self.probed.items() if any(won))


def _is_end(episode: Episode, taken: int) -> bool:
    return taken == len(episode.steps) and episode.status != "open"


def _label(score: float | None, won: list[bool]) -> Feedback:
    meta: dict[str, Any] = {"value": fmean(won), "rollouts": len(won)} if won else {}
    text = f"From here, {sum(won)} of {len(won)} tries succeeded." if won else None
    return Feedback(source="", kind="label", score=score, text=text, meta=meta)
