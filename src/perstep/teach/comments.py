"""Finding what was said in words about each step."""

from collections.abc import Iterator, Sequence

from perstep.envs.retry import AGAIN
from perstep.episode import Episode, Feedback, Message, text_of
from perstep.errors import log
from perstep.steps import Names, listed, seen_messages
from perstep.transforms.decisions import Decision, decisions
from perstep.transforms.lessons import played
from perstep.transforms.pairs import learnable
from perstep.transforms.verdicts import Rater

SHOWN = "observation"
"""The name of a source that stands for what the policy was told after a step."""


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
        texts.append(text_of(seen_messages(decision.step)).removesuffix(AGAIN))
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
        for decision in filter(learnable, decisions(episode)):
            if text := comment(decision, sources):
                yield decision, text


def correction(decision: Decision) -> Message | None:
    """Return the turn with the most trusted edit of this step. Half a turn is no model."""
    verdict = Rater().own(decision.step) if decision.ends_turn else None
    return decision.reply(verdict.edits[0][1]) if verdict and verdict.edits else None
