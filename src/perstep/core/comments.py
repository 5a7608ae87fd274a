"""Finding what was said in words about each step."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from perstep.core.decision import Decision, decisions, is_learnable
from perstep.core.episode import Episode, Feedback, Message, text_of
from perstep.core.errors import log
from perstep.core.grouping import played
from perstep.core.ratings import Rater
from perstep.core.steps import Names, listed, seen_messages, with_advice

SHOWN = "observation"
"""The name of a source that stands for what the policy was told after a step."""


RETRY_PROMPT = "Try again."  # what `--env retry` adds to its feedback


def feedback_on(decision: Decision) -> list[Feedback]:
    """Return the feedback on a step. That on an episode goes to its last."""
    episode, step = decision.episode, decision.step
    return step.feedback + episode.feedback * (step is episode.steps[-1])


def comment(decision: Decision, sources: Names = ()) -> str:
    """Return what these sources, or all, said in the `feedback_on` a step."""
    names, entries = listed(sources), feedback_on(decision)
    heard = (f for f in entries if f.target == "action" and (f.source in names or not names))
    texts = [entry.text or "" for entry in heard]
    if SHOWN in names:
        texts.append(text_of(seen_messages(decision.step)).removesuffix(RETRY_PROMPT))
    return "\n".join(dict.fromkeys(filter(None, map(str.strip, texts))))


def warn_of_silence(episodes: Sequence[Episode], sources: Names) -> None:
    """Name each source that said nothing at all, since it may be misspelt."""
    lists = (own for e in episodes for own in (e.feedback, *(step.feedback for step in e.steps)))
    heard = {entry.source for entries in lists for entry in entries if entry.text}
    for name in sorted(set(listed(sources)) - heard - {SHOWN}):
        log.warning("No comment is from %r. Sources: %s.", name, ", ".join(sorted(heard)) or "none")


def commented_steps(
    episodes: Sequence[Episode], sources: Names = ()
) -> Iterator[tuple[Decision, str]]:
    """Yield each decision that has a comment, with it."""
    warn_of_silence(episodes, sources)
    for episode in played(episodes):
        for decision in filter(is_learnable, decisions(episode)):
            if text := comment(decision, sources):
                yield decision, text


def correction(decision: Decision) -> Message | None:
    """Return the turn with the most trusted edit of this step. Half a turn is no model."""
    verdict = Rater().own(decision.step) if decision.ends_turn else None
    return decision.reply(verdict.edits[0][1]) if verdict and verdict.edits else None


class Note(NamedTuple):
    """The words on one step. Unless all of them have a span, they are about the whole step."""

    decision: Decision
    text: str
    spans: list[tuple[int, int]]
    score: float | None

    @property
    def prompt(self) -> list[Message]:
        """The step's prompt with the note at its end, so that all before it is unchanged."""
        return with_advice(self.decision.prompt, self.text)


def notes(episode: Episode, sources: Names = ()) -> Iterator[Note]:
    """Yield a note for each step that has words, or else whose episode has.

    Only those of the `sources` count, if any are named.
    """
    heard = listed(sources)

    def worded(feedback: list[Feedback]) -> list[Feedback]:
        about = (f for f in feedback if f.target == "action" and (not heard or f.source in heard))
        return [entry for entry in about if _words(entry)]

    overall = [entry.model_copy(update={"span": None}) for entry in worded(episode.feedback)]
    for decision in filter(is_learnable, decisions(episode)) if episode.status != "failed" else ():
        if said := worded(decision.step.feedback) or overall:
            spans = [entry.span for entry in said if entry.span]
            scores = [entry.score for entry in said if entry.score is not None]
            text = "\n".join(map(_words, said))
            yield Note(
                decision, text, spans * (len(spans) == len(said)), fmean(scores) if scores else None
            )


def _words(entry: Feedback) -> str:
    """The reason for a missing verdict is about the judge, and not about the step."""
    if "missing" in entry.meta:
        return ""
    edit = f"A better reply: {text_of(entry.edit)}" if entry.edit is not None else ""
    return "\n".join(filter(None, [(entry.text or "").strip(), edit]))
