"""perstep's own format: one episode a line, with each token context stored as a difference."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from perstep.episode import Episode
from perstep.errors import InputError, explain
from perstep.files import json_lines, write_lines
from perstep.sequences import shared_length

FORMAT = 1


def matches(record: dict[str, Any]) -> bool:
    """Other formats have `steps` too: as text, as messages, or under ATIF's `schema_version`."""
    if not isinstance(steps := record.get("steps"), list):
        return False
    if "format" in record and str(record["format"]).isdigit():
        return True
    is_atif = str(record.get("schema_version")).startswith("ATIF")
    return not is_atif and not any(
        isinstance(step, str) or (isinstance(step, dict) and _is_message(step)) for step in steps
    )


def _is_message(step: dict[str, Any]) -> bool:
    keys = step.keys()
    return "action" not in keys and (keys >= {"role", "content"} or keys >= {"source", "message"})


def read(path: Path) -> Iterator[Episode]:
    """Yield the episodes of a log. A bad line is an error that names the file, line and cause."""
    for number, record in json_lines(path):
        yield decode(record, f"{path}, line {number}")


def write(episodes: Iterable[Episode], path: Path) -> None:
    """Replace `path` with a log of these episodes, all or nothing."""
    write_lines(path, map(encode, episodes))


def encode(episode: Episode) -> str:
    """Return an episode's line. `tokens.keep` counts ids taken over from the step before."""
    record = episode.model_dump(exclude_defaults=True)
    record["status"] = episode.status
    before: list[int] = []
    for step, stored in zip(episode.steps, record["steps"], strict=True):
        if "advantage" in step.model_fields_set:
            stored["advantage"] = step.advantage
        if step.tokens:
            context = step.tokens.context
            if keep := shared_length(before, context):
                stored["tokens"] |= {"keep": keep, "context": context[keep:]}
            before = context + step.tokens.action
    return json.dumps({"format": FORMAT} | record, ensure_ascii=False, separators=(",", ":"))


def decode(record: Any, place: str) -> Episode:
    """Return the episode that a parsed line holds, using the line up. Errors begin with `place`."""
    try:
        return from_record(record)
    except ValueError as error:
        cause = explain(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{place}: {cause}") from error


def from_record(record: Any) -> Episode:
    """As `decode`, but raise a `ValueError` that names no place."""
    if not isinstance(record, dict) or not isinstance(record.get("steps"), list):
        raise ValueError("expected an episode: an object with a list of 'steps'")
    if (version := record.pop("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise ValueError(f"format {version!r:.20} is not {FORMAT}; a newer perstep may read it")
    keeps = [_pop_keep(step) for step in record["steps"]]
    episode = Episode.model_validate(record)
    before: list[int] = []
    for index, (step, keep) in enumerate(zip(episode.steps, keeps, strict=True)):
        if step.tokens:
            if not 0 <= keep <= len(before):
                raise ValueError(f"steps[{index}].tokens.keep is {keep}, of only {len(before)} ids")
            step.tokens.context = before[:keep] + step.tokens.context
            before = step.tokens.context + step.tokens.action
    return episode


class _Difference(BaseModel):
    keep: int


def _pop_keep(step: Any) -> int:
    has_tokens = isinstance(step, dict) and isinstance(step.get("tokens"), dict)
    return _Difference(keep=step["tokens"].pop("keep", 0)).keep if has_tokens else 0
