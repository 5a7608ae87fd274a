"""perstep's own format: one episode a line, with each long context stored as a difference."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from perstep.core.episode import CheckedMessage, Episode, Medium, Message, Step, Tokens
from perstep.core.errors import InputError, explain
from perstep.core.files import Like, json_lines, write_lines
from perstep.core.sequences import SharedIds, shared_length
from perstep.core.steps import action_message, observation_messages
from perstep.formats import attachments
from perstep.formats.credentials import without_given

FORMAT = 1

_LONG_CONTEXT = 16  # messages in common; a shorter context is written whole, for people to read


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


def write(episodes: Iterable[Episode], path: Path, *, like: Like = None) -> None:
    """Replace `path` with a log of these episodes, all or nothing."""
    write_lines(path, map(encode, episodes), like=like)


def encode(episode: Episode) -> str:
    """Return an episode's line. `tokens.keep` counts ids taken over from the step before."""
    episode = without_given(episode)
    apart: Any = {"steps": {"__all__": {"context": True, "tokens": {"context"}}}}
    record = episode.model_dump(exclude_defaults=True, exclude=apart)
    record["status"] = episode.status
    differences = _token_differences([step.tokens for step in episode.steps if step.tokens])
    histories: dict[str | None, list[Any]] = {}
    for step, stored in zip(episode.steps, record["steps"], strict=True):
        if step.context is not None:
            stored["context"] = _context_difference(step.context, histories.get(step.agent, []))
            histories[step.agent] = _history_after(step)
        if "advantage" in step.model_fields_set:
            stored["advantage"] = step.advantage
        if step.tokens:
            stored["tokens"] = {"context": []} | stored["tokens"] | next(differences)
    line = _dumps(record)
    return _dumps(attachments.pooled(record)) if ";base64," in line else line


def _dumps(record: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT} | record, ensure_ascii=False, separators=(",", ":"))


def _context_difference(seen: list[Message], before: list[Message]) -> Any:
    """`but` replaces single messages among those kept, such as a system prompt with a clock."""
    keep = shared_length(before, seen)
    alike = {i for i in range(keep, min(len(before), len(seen))) if before[i] == seen[i]}
    if len(alike) >= _LONG_CONTEXT:
        end = max(alike) + 1
        changed = {str(i): seen[i] for i in range(keep, end) if i not in alike}
        return {"keep": end, "but": changed, "then": seen[end:]}
    return {"keep": keep, "then": seen[keep:]} if keep >= _LONG_CONTEXT else seen


def _token_differences(sampled: list[Tokens]) -> Iterator[dict[str, Any]]:
    """Yield how each context is stored. Those that came from a log are not written out for it."""
    before = Tokens(context=[], action=[])
    for tokens in sampled:
        keep, added = _known_edit(tokens, before) or _edit(tokens.model_copy(), before.model_copy())
        kept = _media_within(before, keep)
        new = [m.model_dump(exclude_defaults=True) for m in tokens.media if m not in kept]
        yield (
            {"context": added} | ({"keep": keep} if keep else {}) | ({"media": new} if kept else {})
        )
        before = tokens


def _known_edit(tokens: Tokens, before: Tokens) -> tuple[int, list[int]] | None:
    ids, earlier = vars(tokens)["context"], vars(before)["context"]
    if not (isinstance(ids, SharedIds) and isinstance(earlier, SharedIds)):
        return None
    edit = ids.edit_after(earlier, before.action)
    return (
        edit if edit and _media_within(before, edit[0]) == _media_within(tokens, edit[0]) else None
    )


def _edit(tokens: Tokens, before: Tokens) -> tuple[int, list[int]]:
    keep = shared_length(sum(before.keyed(), ()), tokens.keyed()[0])
    return keep, tokens.context[keep:]


def _media_within(tokens: Tokens, length: int) -> list[Medium]:
    return [medium for medium in tokens.media if medium.end <= length]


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
    record = attachments.restored(record)
    kept_ids = [_pop_kept_ids(step) for step in record["steps"]]
    kept_messages = [_pop_kept_messages(step) for step in record["steps"]]
    episode = Episode.model_validate(record)
    if any(kept_messages):
        _restore_contexts(episode.steps, kept_messages)
    _restore_ids(episode.steps, kept_ids)
    return episode


def _restore_ids(steps: list[Step], keeps: list[int]) -> None:
    before = Tokens(context=[], action=[])
    edits: list[tuple[int, list[int]]] = []
    for index, (step, keep) in enumerate(zip(steps, keeps, strict=True)):
        if tokens := step.tokens:
            if not 0 <= keep <= (known := before.length("context") + len(before.action)):
                raise ValueError(f"steps[{index}].tokens.keep is {keep}, of only {known} ids")
            edits.append((keep, tokens.context + tokens.action))
            vars(tokens)["context"] = SharedIds(edits, len(edits) - 1, keep + len(tokens.context))
            tokens.media[:0] = _media_within(before, keep)
            before = tokens


def _history_after(step: Step) -> list[Message]:
    return [*(step.context or ()), action_message(step), *observation_messages(step)]


def _restore_contexts(steps: list[Step], differences: list["_Kept | None"]) -> None:
    histories: dict[str | None, list[Message]] = {}
    for index, (step, kept) in enumerate(zip(steps, differences, strict=True)):
        if step.context is not None:
            keep, changed = (kept.keep, kept.but) if kept else (0, {})
            if not 0 <= keep <= len(before := histories.get(step.agent, [])):
                raise ValueError(f"steps[{index}].context.keep is {keep}, of only {len(before)}")
            step.context = before[:keep] + step.context
            for place, message in changed.items():
                if not 0 <= place < keep:
                    raise ValueError(f"steps[{index}].context.but has {place}, of only {keep}")
                step.context[place] = message
            histories[step.agent] = _history_after(step)


class _Kept(BaseModel):
    """Checks the count that a stored difference takes over from the step before."""

    keep: int
    but: dict[int, CheckedMessage] = {}


def _pop_kept_messages(step: Any) -> _Kept | None:
    stored = step.get("context") if isinstance(step, dict) else None
    if not isinstance(stored, dict) or stored.keys() - {"but"} != {"keep", "then"}:
        return None
    step["context"] = stored["then"] or []
    return _Kept.model_validate(stored)


def _pop_kept_ids(step: Any) -> int:
    has_tokens = isinstance(step, dict) and isinstance(step.get("tokens"), dict)
    return _Kept(keep=step["tokens"].pop("keep", 0)).keep if has_tokens else 0
