"""The judge that compares an episode with its reference."""

from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict, ValidationError

from perstep.core.episode import Episode, content_of
from perstep.core.errors import InputError, explain
from perstep.core.steps import Names, action_message, observation_messages
from perstep.judges.call_diff import departures
from perstep.judges.finding import DOUBT, FAULT, Found, finding, quote
from perstep.judges.matching import Expected
from perstep.judges.writes import changes_state

LONGEST_ANSWER = 80


class Reference(BaseModel):
    """The calls that solve a task, and what must be said. None means that calls are not checked."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    actions: list[Expected] | None = None
    outputs: list[str] | None = None


def reference(episodes: list[Episode], *, state_changing: Names = ()) -> Iterator[Found]:
    """Find the writes that differ from the reference's, and the outputs that were never said.

    A right answer has many spellings, so a known success is not checked against a bare answer.
    """
    is_write = changes_state(state_changing)
    for episode in episodes:
        gold = reference_of(episode)
        if gold.actions is not None:
            yield from departures(episode, gold.actions, is_write, "the reference")
        if episode.status == "open":
            continue
        if unsaid := _unsaid(episode, gold.outputs or []):
            why = "The agent never said what the reference requires."
            yield episode, finding(FAULT, "omitted output", why, f"expected {quote(unsaid)}")
        if (answer := _short_answer(episode)) and episode.steps and not episode.success:
            last = episode.steps[-1]
            if _plain(answer) not in _plain(last.text):
                why = "The last step does not give the reference answer."
                yield last, finding(DOUBT, "wrong answer", why, f"expected {answer}")


def reference_of(episode: Episode) -> Reference:
    """Return the episode's reference. With no user to act, the user's calls fall to the agent."""
    given = episode.reference
    try:
        gold = Reference.model_validate(given if isinstance(given, dict) else {})
    except ValidationError as error:
        where = f"episode {episode.id or episode.task or 'without an id'!r}"
        raise InputError(f"{where}: reference.{explain(error)}") from error
    if not any(m.get("role") == "user" for s in episode.steps for m in observation_messages(s)):
        for action in gold.actions or ():
            action.requestor = "assistant"
    return gold


def _short_answer(episode: Episode) -> str | None:
    """Return a reference that is a number or a few words, as opposed to a worked solution."""
    text = str(episode.reference).strip() if type(episode.reference) in (str, int, float) else ""
    return text if 0 < len(text) <= LONGEST_ANSWER else None


def has_reference(episode: Episode) -> bool:
    """Say whether the judge has anything to compare the episode with."""
    gold = reference_of(episode)
    return gold.actions is not None or bool(gold.outputs or _short_answer(episode))


def _unsaid(episode: Episode, outputs: list[str]) -> list[str]:
    """Return the outputs that are in no message, case and commas aside, as tau-bench checks."""
    said = [_plain(content_of(action_message(s))) for s in episode.steps]
    return [output for output in outputs if not any(_plain(output) in text for text in said)]


def _plain(text: str) -> str:
    return text.lower().replace(",", "")
