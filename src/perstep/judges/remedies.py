"""The judge that says what to do about each kind of error, after QueryAgent's ERASER."""

import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field, ValidationError

from perstep.core import steps
from perstep.core.episode import Episode, Step, text_of
from perstep.core.errors import InputError, explain
from perstep.core.files import read_toml
from perstep.core.loading import Location
from perstep.core.settings import Settings
from perstep.judges.finding import FAULT, Found, finding, quote


class Remedy(Settings):
    """A kind of error, the pattern that shows it in an observation, and what to do about it."""

    kind: str
    pattern: re.Pattern[str]
    advice: str


class _File(Settings):
    remedies: list[Remedy] = Field(min_length=1)


_USUAL = [
    Remedy(kind=kind, pattern=re.compile(pattern, re.IGNORECASE), advice=advice)
    for kind, pattern, advice in [
        (
            "unknown tool",
            r"(unknown|no such|no) (tool|function|command)|command not found",
            "That tool does not exist. Use one of those that you were given.",
        ),
        (
            "bad arguments",
            r"argument|parameter|required|invalid|json",
            "The call was malformed. Check the name and the type of each argument.",
        ),
        (
            "not found",
            r"not found|no such|does not exist",
            "That item does not exist. Look up the right name or id, and do not guess.",
        ),
        (
            "not allowed",
            r"denied|forbidden|not (allowed|permitted)",
            "That is not allowed. Do not try it again: find a permitted way, or say so.",
        ),
        ("timeout", r"timed? ?out", "That took too long. Ask for less at a time."),
        ("tool error", "", "That failed. Read the error, and change what it names."),
    ]
]


def remedies(episodes: list[Episode], *, remedy_file: Location | None = None) -> Iterator[Found]:
    """Fault each step that met a known kind of error, with the advice for the first such kind.

    The patterns of `remedy_file` are tried on every observation, and then ours on errors alone.
    """
    own = _read(Path(remedy_file)) if remedy_file else []
    for step in (step for episode in episodes for step in episode.steps):
        for remedy, text in _tried(step, own):
            if remedy.pattern.search(text):
                yield step, finding(FAULT, remedy.kind, remedy.advice, quote(text))
                break


def _tried(step: Step, own: list[Remedy]) -> Iterator[tuple[Remedy, str]]:
    """A text environment's errors come in the user's role, so the role is set aside."""
    if seen := steps.seen_messages(step):
        yield from ((remedy, text_of(seen)) for remedy in own)
    if failed := [message for message in seen if steps.is_error(message | {"role": "tool"})]:
        yield from ((remedy, text_of(failed)) for remedy in _USUAL)


def _read(path: Path) -> list[Remedy]:
    try:
        return _File(**read_toml(path)).remedies
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
