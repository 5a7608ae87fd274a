"""Labels on which several sources agree."""

from collections.abc import Iterator

from perstep.core.episode import Episode, Feedback
from perstep.core.errors import InputError, unknown
from perstep.core.registry import JUDGES
from perstep.core.steps import Names, listed, verdict_on
from perstep.judges.finding import Found
from perstep.judges.gaps import steps_of, unscored


def consensus(episodes: list[Episode], *, sources: Names) -> Iterator[Found]:
    """Label an episode only if all `sources` name the same first error, or all name none.

    Consensus filtering. Steps before the error get 1, it gets -1, and later ones are unlabelled.
    The sources must have judged already.
    """
    if len(sources := list(dict.fromkeys(listed(sources)))) < 2:
        raise InputError("setting sources: consensus needs two or more, such as completions,formal")
    present = {entry.source for step in steps_of(episodes) for entry in step.feedback}
    if absent := [source for source in sources if source not in present]:
        if absent[0] not in JUDGES:
            raise unknown("source of feedback", absent[0], present)
        why = f"{absent[0]} has said nothing of any step, and must judge first"
        yield from unscored(steps_of(episodes), "consensus", why)
        return
    disputed = []
    for episode in episodes:
        first, *others = (_first_error(episode, source) for source in sources)
        if first is None or any(other != first for other in others):
            disputed += episode.steps
            continue
        for place, step in enumerate(episode.steps):
            score = 1.0 if place < first else -1.0 if place == first else None
            yield step, Feedback(source="consensus", kind="label", score=score)
    yield from unscored(disputed, "consensus", "the sources do not agree on their first error")


def _first_error(episode: Episode, source: str) -> int | None:
    """Return the place of the first negative score, or else the length. None if it is unknown."""
    for place, step in enumerate(episode.steps):
        if (score := verdict_on(step, source)) is None:
            return None
        if score < 0:
            return place
    return len(episode.steps)
