"""What a reward model learns from: labels on steps, outcomes, and pairs. This needs no torch."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Literal, TypeAlias

from perstep.episode import Episode, Step, canonical
from perstep.steps import signal
from perstep.transforms.filters import groups
from perstep.transforms.pairs import Pair, pairs
from perstep.transforms.verdicts import Rater

Sources: TypeAlias = str | tuple[str, ...]
Level: TypeAlias = Literal["step", "episode"]
LABELS = ("human", "label")


def label_of(of: Step | Episode, sources: Sources = LABELS) -> float | None:
    """Return the score from the first of the sources that gives one. None is not a wrong step."""
    given = (signal(of, source) for source in _names(sources))
    return next((score for score in given if score is not None), None)


def step_labels_of(episode: Episode, sources: Sources = LABELS) -> dict[int, float]:
    """Return the labels by place, of steps that are neither copies nor mere context."""
    steps = list(enumerate(episode.steps))[episode.shared :]
    labels = {place: label_of(step, sources) for place, step in steps if step.train}
    return {place: label for place, label in labels.items() if label is not None}


def worth(episode: Episode) -> float | None:
    """Return how well an episode ended: its return, or else its rating, or else its success."""
    if episode.status in ("failed", "open"):
        return None
    known = (x for x in (episode.score, label_of(episode), episode.success) if x is not None)
    return next(map(float, known), None)


def succeeded(episode: Episode) -> bool | None:
    """Say whether an episode that has ended did well, on a person's word before the outcome's."""
    return None if episode.status in ("failed", "open") else Rater().success(episode)


def step_pairs(episodes: Sequence[Episode], sources: Sources = LABELS) -> list[Pair]:
    """Return a better and a worse step, wherever both follow one prompt. See `transforms.pairs`."""
    own = next((source for source in _names(sources) if source not in LABELS), "label")
    return list(pairs([e for e in episodes if e.status != "failed"], Rater(signal=own)))


def episode_pairs(episodes: Sequence[Episode]) -> Iterator[tuple[Episode, Episode]]:
    """Yield a better and a worse episode, for every two in a group that ended differently."""
    for group in groups(episodes):
        known = [(value, e) for e in group if (value := worth(e)) is not None and e.steps]
        yield from ((a, b) for (x, a), (y, b) in permutations(known, 2) if x > y + 1e-9)


def labelled(episodes: list[Episode], *, labels: Sources = LABELS) -> list[Episode]:
    """Keep the episodes that have a label on some step."""
    return [episode for episode in episodes if step_labels_of(episode, labels)]


def ended(episodes: list[Episode]) -> list[Episode]:
    """Keep the episodes of which it is known how they ended."""
    return [episode for episode in episodes if episode.steps and worth(episode) is not None]


def paired(
    episodes: list[Episode], *, pair_level: Level = "episode", labels: Sources = LABELS
) -> list[Episode]:
    """Keep the tasks that have a pair to learn from."""
    if pair_level == "step":
        found = [pair.decision.episode for pair in step_pairs(episodes, labels)]
    else:
        found = [better for better, _ in episode_pairs(episodes)]
    tasks = set(map(task_name, found))
    return [episode for episode in episodes if task_name(episode) in tasks]


def task_name(episode: Episode) -> str:
    """Return an episode's task, or else its group, or else how it opens."""
    first = [step.context or step.action for step in episode.steps[:1]]
    names = (episode.task, episode.group, episode.messages or first)
    return canonical(next(name for name in names if name is not None))


def _names(sources: Sources) -> Sequence[str]:
    return [name.strip() for name in sources.split(",")] if isinstance(sources, str) else sources
