"""What to tell someone whose log was not understood, or only in part."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from perstep.core.episode import Episode
from perstep.formats.maps import mapped
from perstep.formats.maps.fields import FieldMap
from perstep.formats.maps.paths import outline
from perstep.formats.plain_keys import spellings
from perstep.formats.records import Object
from perstep.formats.values import rest

MOST_PATHS = 24

_DOUBTFUL = ("score", "correct", "result", "grade")
"""Keys that may be an outcome, or a rating on any scale, or an answer."""


def why_unknown(value: Any, fields: FieldMap) -> str:
    """Say why a record fits no format, and which paths it offers to a field map."""
    if isinstance(value, ValueError):
        return str(value)
    items = list(value.values()) if isinstance(value, dict) else []
    is_keyed = len(items) > 2 and all(
        isinstance(item, dict) and item.keys() == items[0].keys() for item in items
    )
    paths = sorted(outline(items[0] if is_keyed else value), key=lambda path: path.count("."))
    has = f"It has {_listed(paths)}" if paths else f"It is {value!r:.60}"
    if is_keyed:
        has = f"For an object of records, --set fields.records='*'. Each has {_listed(paths)}"
    if not fields.only_names:
        return f"nothing is at {mapped.body(fields)!r}, where the turns should be. {has}"
    is_task = isinstance(value, dict) and value.keys() & {"prompt", "question", "problem"}
    tasks = (
        ". If these are tasks to play, give --env prompts --set env.data=FILE." if is_task else ""
    )
    return (
        f"unknown layout: expected an episode with a list of 'steps', or of 'messages'. {has}. "
        "Say where things are with a field map, such as --set fields.messages=PATH (or "
        "fields.action) --set fields.task=PATH --set fields.outcome=PATH (see `perstep docs logs`)"
        f"{tasks}"
    )


def passed_over(record: Object, episode: Episode, fields: FieldMap) -> Iterator[str]:
    """Yield a warning for each thing that the episode lacks, though its record seems to have it."""
    doubtful = [name for name in _DOUBTFUL if isinstance(record.get(name), int | float)]
    found = ({"outcome": doubtful[0]} if doubtful else {}) | spellings(rest(record))
    is_unscored = episode.success is None and episode.outcome is None and episode.status == "done"
    for fact, name in found.items():
        lacks = episode.task is None if fact == "task" else is_unscored
        if lacks and fact in ("task", "outcome", "success") and name not in fields.paths.values():
            yield f"{name!r} was not read as the {fact}; if it is that, --set fields.{fact}={name}"
    if "format" not in record and all(step.action is None for step in episode.steps):
        texts = [k for s in episode.steps[:1] for k, v in s.meta.items() if isinstance(v, str)]
        if texts:
            yield (
                f"the steps have no 'action', but {_listed(texts)}; "
                "say which it is with --set 'fields.action=steps.*.KEY'"
            )


def scores_in(record: Object) -> list[str]:
    """The readers of traces and of Inspect's logs offer each score under the key `scores.NAME`."""
    return [key for key in record if key.startswith("scores.") and not key.endswith(".value")]


def unchosen_scores(offered: Iterable[str], outcomes: Collection[str]) -> Iterator[str]:
    """Yield a warning if a log offers scores other than those that its outcomes came from."""
    if not (others := [path for path in offered if path not in outcomes]):
        return
    if outcomes:
        taken = _listed(list(outcomes))
        yield f"the outcome is {taken}; choose another with --set fields.outcome: {_listed(others)}"
    else:
        yield f"no score is the outcome; choose one with --set fields.outcome: {_listed(others)}"


def ignored(files: list[Path]) -> str:
    """Return the warning about the files of a folder that are no logs."""
    names = ", ".join(file.name for file in files[:5]) + (", ..." if len(files) > 5 else "")
    return f"ignored, as not a log in a known format ({len(files):,}): {names}"


def left_out(counts: Counter[str]) -> str:
    """Return the warning about the lines, spans and content parts that were not understood."""
    shown = ", ".join(f"{what} ({count:,})" for what, count in counts.most_common(3))
    more = (
        f" and {len(counts) - 3:,} more, which `perstep describe` lists" if len(counts) > 3 else ""
    )
    return f"left out, as not understood: {shown}{more}"


def _listed(paths: list[str]) -> str:
    shown = ", ".join(repr(path[:60]) for path in paths[:MOST_PATHS])
    return shown + ", ..." * (len(paths) > MOST_PATHS)
