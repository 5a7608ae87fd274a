"""The judge that compares an episode with its reference."""

from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict, ValidationError

from perstep.episode import Episode, text_of
from perstep.errors import InputError, explain
from perstep.judges.comparing import departures
from perstep.judges.finding import FAULT, Found, finding, quote
from perstep.judges.matching import Expected
from perstep.judges.writes import ToolNames, changes_state
from perstep.steps import action_message, observation_messages


class Reference(BaseModel):
    """The calls that solve a task, and what must be said. None means that calls are not checked."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    actions: list[Expected] | None = None
    outputs: list[str] | None = None


def reference(episodes: list[Episode], *, state_changing: ToolNames = ()) -> Iterator[Found]:
    """Find the writes that differ from the reference's, and the outputs that were never said."""
    is_write = changes_state(state_changing)
    for episode in episodes:
        gold = reference_of(episode)
        if gold.actions is not None:
            yield from departures(episode, gold.actions, is_write, "the reference")
        if episode.status != "open" and (unsaid := _unsaid(episode, gold.outputs or [])):
            why = "The agent never said what the reference requires."
            yield episode, finding(FAULT, "omitted output", why, quote(unsaid))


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


def _unsaid(episode: Episode, outputs: list[str]) -> list[str]:
    """Return the outputs that are in no message, case and commas aside, as tau-bench checks."""
    said = [_plain(text_of({"content": action_message(s).get("content")})) for s in episode.steps]
    return [output for output in outputs if not any(_plain(output) in text for text in said)]


def _plain(text: str) -> str:
    return text.lower().replace(",", "")
