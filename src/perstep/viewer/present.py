"""An episode as the page shows it: plain data, in which everything from the log is text."""

import json
import math
import re
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

from perstep.core import media, steps
from perstep.core.episode import Episode, Feedback, Message, Step, canonical, text_of
from perstep.evaluate.success import verdict
from perstep.formats.ratings import fingerprints, is_rating

RESULTS = {True: "success", False: "failure", None: "unknown"}
STRIP = 40  # cells in the list's picture of an episode
MOST_COMPARED = 4000  # words and marks; a longer edit is shown whole


def shades(episode: Episode) -> tuple[str, list[float | None]]:
    """Return what colours the steps, and its value at each: credit, or else feedback scores."""
    credit = [step.advantage for step in episode.steps]
    if not any(credit) and any(scores := [_feedback_score(step) for step in episode.steps]):
        return "feedback", scores
    return "none" if all(value is None for value in credit) else "logged", credit


def colours(episode: Episode) -> dict[str, Any]:
    """Return what the list shows of the steps' colours, and sorts by."""
    basis, values = shades(episode)
    known = [value for value in values if value is not None]
    return {
        "basis": basis,
        "lowest": min(known, default=None),
        "peak": max(map(abs, known), default=None),
        "strip": _strip(values),
    }


def summary(episode: Episode) -> dict[str, Any]:
    """Return the episode's line in the list."""
    asked = (message for message in episode.messages if message.get("role") != "system")
    return {
        "id": episode.id,
        "task": episode.task,
        "group": episode.group,
        "result": RESULTS[verdict(episode)],
        "score": episode.score,
        "steps": len(episode.steps),
        "errors": sum(len(steps.tool_errors(step)) for step in episode.steps),
        "rated": sum(any(map(is_rating, step.feedback)) for step in episode.steps),
        "to_label": next((n for n, step in enumerate(episode.steps, 1) if _is_wanted(step)), 0),
        "preview": _words(next(asked, {}))[:160],
        **colours(episode),
    }


def _is_wanted(step: Step) -> bool:
    """Whether the judge `to_label` asks for a rating that the step does not yet have."""
    is_marked = any(entry.source == "to_label" for entry in step.feedback)
    return is_marked and not any(map(is_rating, step.feedback))


def search_text(episode: Episode) -> str:
    """Return the text that a search looks in: all but system prompts and images, in lower case."""
    said: list[Message | str | None] = [m for m in episode.messages if m.get("role") != "system"]
    texts = [episode.id, episode.task, episode.group, episode.reason]
    texts += [entry.text for entry in episode.feedback]
    for step in episode.steps:
        for part in (step.action, step.observation):
            said += part if isinstance(part, list) else [part]
        texts += [entry.text for entry in step.feedback]
    return "\n".join(filter(None, [*texts, *map(_words, said)])).lower()


def transcript(episode: Episode) -> dict[str, Any]:
    """Return all that is shown of an episode beyond its line in the list."""
    facts = episode.model_dump(
        include={"task", "group", "reason", "reference", "env", "seed", "tools", "meta"}
    )
    names = {call.id: call.name for step in episode.steps for call in steps.calls(step) if call.id}
    return {
        "status": episode.status,
        "reason": episode.reason,
        "outcome": episode.outcome,
        "parent": episode.parent and episode.parent.model_dump(),
        "opening": [_message(message, names) for message in episode.messages],
        "transcript": [
            _step(step, names) | {"shade": shade, "fingerprint": mark}
            for step, shade, mark in zip(
                episode.steps, shades(episode)[1], fingerprints(episode), strict=True
            )
        ],
        "feedback": [_feedback(entry, "") for entry in episode.feedback],
        "facts": _facts(facts),
    }


def _feedback_score(step: Step) -> float | None:
    """Return the mean score that the action was given, or else its reward. A value is no score."""
    given = [f.score for f in step.feedback if f.kind != "value" and f.target == "action"]
    scores = [score for score in given if score is not None]
    return fmean(scores) if scores else step.reward or None


def _strip(values: list[float | None]) -> list[float | None]:
    """Shrink a long episode to `STRIP` cells, each showing the strongest of its steps."""
    if (width := math.ceil(len(values) / STRIP)) <= 1:
        return values
    cells = (values[start : start + width] for start in range(0, len(values), width))
    return [max((v for v in cell if v is not None), key=abs, default=None) for cell in cells]


def _step(step: Step, names: dict[str, str]) -> dict[str, Any]:
    texts = {"action": step.text, "observation": text_of(step.observation)}
    facts = step.model_dump(include={"state", "tools", "meta"})
    if step.context is not None:
        facts["context"] = "\n".join(f"{m.get('role')}: {_words(m)}" for m in step.context)
    seen = steps.observation_messages(step)
    if isinstance(step.observation, str):
        seen = [{**seen[0], "role": "observation", "is_error": bool(steps.tool_errors(step))}]
    return {
        **step.model_dump(include={"reward", "agent", "train", "continues"}),
        "action": _message(steps.action_message(step), names),
        "is_text": not isinstance(step.action, dict),
        "observation": [_message(message, names) for message in seen],
        "feedback": [_feedback(entry, texts[entry.target]) for entry in step.feedback],
        "spanned": {entry.target: texts[entry.target] for entry in step.feedback if entry.span},
        "facts": _facts(facts),
    }


def _message(message: Message, names: dict[str, str]) -> dict[str, Any]:
    """Only images that the log itself holds are shown. Any other is named, and never fetched."""
    urls = [url for part in _parts(message) if (url := media.url_of(part)) is not None]
    text = text_of({"content": [part for part in _parts(message) if media.url_of(part) is None]})
    thought = message.get("reasoning_content") or message.get("reasoning")
    shown = {
        "role": canonical(message.get("role") or "message"),
        "name": canonical(message.get("name") or names.get(str(message.get("tool_call_id")), "")),
        "text": text,
        "pretty": _indented(text) if message.get("role") in ("tool", "observation") else None,
        "reasoning": thought and canonical(thought),
        "calls": [_call(call) for call in steps.calls(message)],
        "images": [url for url in urls if media.is_embedded(url)],
        "remote": [url[:200] for url in urls if not media.is_embedded(url)],
        "error": steps.is_error(message),
    }
    return {key: value for key, value in shown.items() if value}


def _call(call: steps.Call) -> dict[str, Any]:
    named = call.arguments if isinstance(call.arguments, dict) else {"": call.arguments}
    return {
        "id": call.id,
        "name": call.name,
        "arguments": _pretty(call.arguments),
        "fields": [[name, _pretty(value)] for name, value in named.items()],
    }


def _feedback(entry: Feedback, about: str) -> dict[str, Any]:
    shown = entry.model_dump(exclude={"edit", "meta"}, exclude_none=True)
    if entry.edit is not None:
        edit = entry.edit if isinstance(entry.edit, dict) else {"content": entry.edit}
        shown |= {"edit": _message(edit, {}), "changes": _changes(about, text_of(edit))}
    if entry.span:
        shown["quote"] = about[slice(*entry.span)]
    if is_rating(entry):
        shown["rating"] = entry.model_dump(include={"score", "text", "edit"})
    return shown


def _changes(old: str, new: str) -> list[tuple[str, str]]:
    """Return an edit as pieces of text, each "kept", "removed" or "added"."""
    a, b = (re.findall(r"\w+|\s+|.", text) for text in (old, new))
    if len(a) + len(b) > MOST_COMPARED:
        return [("added", new)]
    pieces = []
    for tag, i, j, k, m in SequenceMatcher(None, a, b).get_opcodes():
        pieces += [("kept", a[i:j])] if tag == "equal" else [("removed", a[i:j]), ("added", b[k:m])]
    return [(kind, "".join(words)) for kind, words in pieces if words]


def _parts(message: Message) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [content]


def _words(message: Message | str | None) -> str:
    if isinstance(message, dict) and isinstance(message.get("content"), list):
        message = message | {"content": [p for p in _parts(message) if media.url_of(p) is None]}
    return text_of(message)


def _facts(values: dict[str, Any]) -> dict[str, str]:
    return {name: _pretty(value) for name, value in values.items() if value not in (None, [], {})}


def _indented(text: str) -> str | None:
    """Return a JSON object or list laid out for reading, and None for any other text."""
    try:
        return _pretty(json.loads(text)) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _pretty(value: Any, indent: str = "") -> str:
    """Return text as it is, and any other value as JSON with a line for each part that fits one."""
    if isinstance(value, str) and not indent:
        return value
    flat = json.dumps(value, ensure_ascii=False)
    if len(flat) <= 80 or not isinstance(value, dict | list):
        return flat
    inner = indent + "  "
    if isinstance(value, list):
        lines = [_pretty(item, inner) for item in value]
    else:
        lines = [f"{_pretty(key, inner)}: {_pretty(item, inner)}" for key, item in value.items()]
    return f"{flat[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{flat[-1]}"
