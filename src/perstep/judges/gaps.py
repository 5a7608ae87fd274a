"""Saying which steps a judge could not score."""

from collections.abc import Iterable, Iterator

from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import log
from perstep.judges.finding import Found


def unscored(steps: Iterable[Step], judge: str, why: str) -> Iterator[Found]:
    """Count the steps in a warning, and mark each: to an audit, silence is no objection."""
    steps = list(steps)
    if steps:
        log.warning(f"{judge} gave no score to %d steps: {why.replace('%', '%%')}.", len(steps))
    for step in steps:
        yield step, Feedback(source=judge, meta={"missing": why})


def broken(episodes: Iterable[Episode], judge: str) -> Iterator[Found]:
    """Mark the steps of the runs that failed, from which nothing can be played on."""
    failed = steps_of(episode for episode in episodes if episode.status == "failed")
    return unscored(failed, judge, "their runs broke")


def steps_of(episodes: Iterable[Episode]) -> list[Step]:
    """Return every step of these episodes, in order."""
    return [step for episode in episodes for step in episode.steps]
