"""Active selection: the steps whose labels would teach a judge the most."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import InputError
from perstep.core.steps import LABELS, Names, rating, signal

_WHY = {
    "unsure": "{source} is unsure of this step ({score:+.2f}).",
    "convincing": "The episode failed, yet {source} gives this, its worst step, {score:+.2f}.",
}


class _Candidate(NamedTuple):
    rank: float
    score: float
    step: Step


def to_label(
    episodes: list[Episode],
    *,
    scored_by: str = "forest",
    choose: Literal["unsure", "convincing"] = "unsure",
    max_marked: Annotated[int, Field(ge=1)] = 20,
    labels: Names = LABELS,
) -> Iterator[tuple[Step, Feedback]]:
    """Mark unlabelled steps for a person to rate: one an episode at most, and no text twice.

    `unsure` takes the scores nearest 0. `convincing` takes the failed episodes whose worst step
    scores highest, where the judge must be wrong somewhere (Lightman et al. 2023, PRM800K).
    """
    if all(signal(step, scored_by) is None for episode in episodes for step in episode.steps):
        raise InputError(
            f"no step has a score from {scored_by!r}: put that --judge before to_label, "
            "or name another with --set scored_by=NAME"
        )
    chosen = set[str]()
    found = (_candidate(episode, scored_by, choose, labels) for episode in episodes)
    for _, score, step in sorted(filter(None, found), key=lambda candidate: candidate.rank):
        if len(chosen) < max_marked and step.text not in chosen:
            chosen.add(step.text)
            why = _WHY[choose].format(source=scored_by, score=score)
            yield step, Feedback(source="", text=why)


def _candidate(episode: Episode, name: str, choose: str, labels: Names) -> _Candidate | None:
    unrated = (s for s in episode.own_steps if rating(s, labels) is None)
    scored = [(x, step) for step in unrated if (x := signal(step, name)) is not None]
    if not scored or (choose == "convincing" and episode.success is not False):
        return None
    if choose == "convincing":
        score, step = min(scored, key=lambda pair: pair[0])
        return _Candidate(-score, score, step)
    score, step = min(scored, key=lambda pair: abs(pair[0]))
    return _Candidate(abs(score), score, step)
