"""Episodes and their step feedback, as text for a model that writes advice.

It never holds a `reference`.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from perstep.core.episode import Episode, Feedback, Message, Step, text_of
from perstep.core.steps import observation_messages, tool_errors
from perstep.judges.llm.render import Block, course, opening
from perstep.rollout.guidance import noted


def faults(episode: Episode) -> list[int]:
    """Return the places of the steps that met an error, were fined, or were scored below 0."""
    return [
        place
        for place, step in enumerate(episode.steps)
        if tool_errors(step) or step.reward < 0 or _is_blamed(step)
    ]


def failures(episodes: Iterable[Episode]) -> list[Episode]:
    """Return the episodes that have something to teach: all but the flawless successes."""
    return [e for e in episodes if e.steps and (not e.success or faults(e) or _is_blamed(e))]


def traces(episodes: Iterable[Episode]) -> list[Block]:
    """Return each episode: how it ended, its task, and its steps, each with its feedback."""
    return [block for episode in episodes for block in _trace(episode)]


def complaints(episodes: Iterable[Episode]) -> list[Block]:
    """Return only what was said against the episodes: errors, and words that are not praise."""
    found = []
    for episode in episodes:
        for place, step in enumerate(episode.steps):
            found += [Block("error", text_of(error), place) for error in tool_errors(step)]
            found += _remarks(_adverse(step), place)
        found += _remarks(_adverse(episode))
    return list(dict.fromkeys(found))


def pictures(episodes: Iterable[Episode]) -> Iterator[Message]:
    """Yield the images that the policy was shown."""
    for episode in episodes:
        for message in chain(episode.messages, *map(observation_messages, episode.steps)):
            parts = message["content"] if isinstance(message.get("content"), list) else ()
            yield from (p for p in parts if isinstance(p, dict) and p.get("type") == "image_url")


def _trace(episode: Episode) -> Iterator[Block]:
    verdict = {True: "It succeeded.", False: "It failed.", None: "Its outcome is unknown."}
    score = "" if episode.score is None else f" Its score is {episode.score:g}."
    yield Block("episode", f"{verdict[episode.success]}{score} {episode.reason or ''}".strip())
    for block in opening(episode):  # the instructions are shown once, by themselves
        text = block.text.removesuffix(noted(episode) or "") if block.by == "system" else block.text
        if text.strip():
            yield block._replace(text=text.strip())
    for step, (place, blocks) in zip(
        episode.steps, groupby(course(episode), lambda block: block.step), strict=True
    ):
        yield from blocks
        if step.reward:
            yield Block("feedback", f"Reward {step.reward:g}.", place)
        yield from _remarks(step.feedback, place)
    yield from _remarks(episode.feedback)


def _is_blamed(of: Episode | Step) -> bool:
    return any((entry.score or 0) < 0 for entry in of.feedback)


def _adverse(of: Episode | Step) -> list[Feedback]:
    return [entry for entry in of.feedback if entry.text and (entry.score or 0) <= 0]


def _remarks(feedback: Sequence[Feedback], place: int | None = None) -> Iterator[Block]:
    for entry in feedback:
        score = None if entry.score is None else f"Score {entry.score:.2g}."
        edit = entry.edit and f"Better: {text_of(entry.edit)}"
        if said := [text for text in (score, entry.text, edit) if text]:
            yield Block("feedback", " ".join(map(str, said)), place, entry.source)
