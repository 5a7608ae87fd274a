"""What a teacher is told about a step, and the student is not. This needs no torch."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from perstep.episode import Episode, Feedback, Message, text_of
from perstep.steps import Names, advised, listed
from perstep.transforms.decisions import Decision, decisions
from perstep.transforms.pairs import learnable


class Note(NamedTuple):
    """The words on one step. Unless all of them have a span, they are about the whole step."""

    decision: Decision
    text: str
    spans: list[tuple[int, int]]
    score: float | None

    @property
    def prompt(self) -> list[Message]:
        """The step's prompt with the note at its end, so that all before it is unchanged."""
        return advised(self.decision.prompt, self.text)


def notes(episode: Episode, sources: Names = ()) -> Iterator[Note]:
    """Yield a note for each step that has words, or else whose episode has.

    Only those of the `sources` count, if any are named.
    """
    heard = listed(sources)

    def worded(feedback: list[Feedback]) -> list[Feedback]:
        about = (f for f in feedback if f.target == "action" and (not heard or f.source in heard))
        return [entry for entry in about if _words(entry)]

    overall = [entry.model_copy(update={"span": None}) for entry in worded(episode.feedback)]
    for decision in filter(learnable, decisions(episode)) if episode.status != "failed" else ():
        if said := worded(decision.step.feedback) or overall:
            spans = [entry.span for entry in said if entry.span]
            scores = [entry.score for entry in said if entry.score is not None]
            text = "\n".join(map(_words, said))
            yield Note(
                decision, text, spans * (len(spans) == len(said)), fmean(scores) if scores else None
            )


def commented(episodes: list[Episode], *, comments: Names = ()) -> list[Episode]:
    """Keep the episodes that have words on some step."""
    return [episode for episode in episodes if any(notes(episode, comments))]


def _words(entry: Feedback) -> str:
    """The reason for a missing verdict is about the judge, and not about the step."""
    if "missing" in entry.meta:
        return ""
    edit = f"A better reply: {text_of(entry.edit)}" if entry.edit is not None else ""
    return "\n".join(filter(None, [(entry.text or "").strip(), edit]))
