"""Labelled steps to fit on, kept apart from the tasks that the fit will score."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError
from perstep.core.holdout import lot
from perstep.core.loading import Location
from perstep.core.steps import Names, listed, rating
from perstep.formats.reading import ReadSettings, all_episodes

FOLDS = 5
FEWEST = 5  # good steps, and bad ones


def label(step: Step, sources: Names) -> bool | None:
    """Say whether the first of `sources` to rate a step found it good. Neutral is None."""
    return score > 0 if (score := rating(step, sources)) else None


def labelled(
    episodes: Sequence[Episode], examples: Location | None, sources: Names
) -> list[Episode]:
    """Return the episodes with labels: those of the log `examples`, or else of `episodes`."""
    pool = all_episodes(examples, ReadSettings()) if examples else episodes
    found = [e for e in pool if any(label(step, sources) is not None for step in e.own_steps)]
    if not found:
        raise InputError(
            f"no step of {examples or 'the log'} has a label from {' or '.join(listed(sources))}. "
            "Rate some in `perstep view`, or name a labelled log with --set examples=LOG, as "
            "training and an audit always must"
        )
    return found


def crossed(
    known: Sequence[Episode], episodes: Sequence[Episode]
) -> Iterator[tuple[list[Episode], list[Episode]]]:
    """Yield pairs of examples and episodes to score, which share no task.

    A task that has labels is scored by a fit without its fold, so no score has seen its own label.
    """
    lots = [lot(example) for example in known]
    seen, folds = set(lots), defaultdict[int | None, list[Episode]](list)
    for episode in episodes:
        folds[own % FOLDS if (own := lot(episode)) in seen else None].append(episode)
    for fold, members in folds.items():
        yield [e for e, own in zip(known, lots, strict=True) if own % FOLDS != fold], members


def require_both(good: Sequence[bool]) -> None:
    if min(sum(good), len(good) - sum(good)) < FEWEST:
        raise InputError(
            f"too few labels to fit: {sum(good)} good and {len(good) - sum(good)} bad steps, once "
            f"the tasks to be scored are set aside. It takes {FEWEST} of each, from several tasks"
        )
