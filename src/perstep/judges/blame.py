"""From the judges' feedback to one answer an episode: where it went wrong, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from perstep.episode import Episode, Feedback, Message, canonical
from perstep.judges import RULES
from perstep.judges.errors import errors
from perstep.judges.feedback import add_feedback
from perstep.judges.loops import loops
from perstep.judges.reference import reference
from perstep.judges.trials import trials
from perstep.judges.writes import ToolNames


@dataclass(frozen=True)
class Blame:
    """Why the episode at `index` failed. `step` counts from 0, and is None if no step is at fault."""

    index: int
    step: int | None
    cause: str
    why: str
    evidence: str = ""
    judge: str | None = None
    shows: Literal["symptom", "cause"] | None = None
    target: Literal["action", "observation"] = "action"
    edit: str | Message | None = None


def blame(episodes: Sequence[Episode], *, state_changing: ToolNames = ()) -> list[Blame]:
    """Return an answer for each unsuccessful episode, from the judges that need no model."""
    judged = list(episodes)
    writes = {"state_changing": state_changing}
    judges = partial(reference, **writes), partial(trials, **writes), errors, loops
    for name, judge in zip(RULES, judges, strict=True):
        judged = add_feedback(judged, judge, name)[0]
    return [decide(i, e, RULES) for i, e in enumerate(judged) if e.success is False]


def decide(index: int, episode: Episode, sources: Sequence[str]) -> Blame:
    found = [(s, f) for s, f in _feedback(episode) if f.source in sources and (f.score or 0) < 0]
    if not found:
        return Blame(index, None, "cannot tell", "No judge found a fault.")
    step, f = min(found, key=lambda p: (p[1].score, sources.index(p[1].source), p[0] is None))
    evidence = canonical(f.meta.get("evidence", ""))
    return Blame(
        index, step, f.meta["cause"], f.text or "", evidence, f.source, "symptom", f.target, f.edit
    )


def _feedback(episode: Episode) -> Iterator[tuple[int | None, Feedback]]:
    yield from ((i, entry) for i, step in enumerate(episode.steps) for entry in step.feedback)
    yield from ((None, entry) for entry in episode.feedback)
