"""From a log to training data."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from perstep.core.arguments import choose, resources_of, settings_of
from perstep.core.episode import Episode, Tool
from perstep.core.errors import InputError, require_known, unknown
from perstep.core.files import parse_json, read_bytes
from perstep.core.holdout import held_out
from perstep.core.loading import load
from perstep.core.outputs import claim
from perstep.core.protocols import Judge
from perstep.core.registry import JUDGES
from perstep.formats import datasets, native
from perstep.formats.conversation.messages import tool_schemas
from perstep.formats.credentials import masked_episode
from perstep.formats.reading import ReadSettings, Source, all_episodes, check_out, files_of
from perstep.formats.training_data import as_rated
from perstep.judges.feedback import add_feedback
from perstep.transforms.dataset import Account, RowSettings, dataset
from perstep.transforms.redact import Redactor
from perstep.transforms.rows import KINDS

FORMATS = ("episodes", *KINDS)

_USUAL_JUDGE = "reference"


def _texts(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


class ExportSettings(RowSettings, ReadSettings):
    """The settings of `perstep export`. A judge adds its own."""

    judge: str = "none"
    tools: Path | None = None
    redact: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_texts)] = ()
    keep_credentials: bool = False
    test_share: float = Field(0.0, ge=0, lt=1)
    seed: int = Field(0, ge=0)


@dataclass
class Exported(Account):
    """What went into a data set, and what did not."""

    episodes: int = 0
    rows: dict[str, int] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    redacted: Counter[str] = field(default_factory=Counter)
    credentials: int = 0


def export(
    source: Source,
    kind: str,
    out: str | Path | None = None,
    /,
    *,
    force: bool = False,
    **given: Any,
) -> Exported:
    """Read, judge, split, redact, choose and write a log. Return what was kept and dropped.

    Args:
        source: A log, as for `read`.
        kind: "episodes", "sft", "dpo", "kto" or "stepwise".
        out: A JSON Lines file. With none, nothing is written.
        force: Replace the files that exist.
        **given: As for `perstep export`, such as `judge`, `redact` or `test_share`.
    """
    if kind not in FORMATS:
        raise unknown("format", kind, FORMATS)
    settings, judge = _settings(({"judge": "auto"} if kind == "dpo" else {}) | given)
    result = Exported(files=_files(Path(out) if out else None, source, settings))
    with ExitStack() as stack:
        for file in result.files.values():
            stack.enter_context(claim(file, force=force))
        split = _examples(source, kind, settings, judge, result)
        result.rows = {side: len(part) for side, part in split.items()}
        if kind == "episodes":
            for side, file in result.files.items():
                native.write(split[side], file, like=files_of(source))
        elif result.files:
            written = {file: split[side] for side, file in result.files.items()}
            datasets.write(written, like=files_of(source))
    return result


def _examples(
    source: Source,
    kind: str,
    settings: ExportSettings,
    judge: Judge | None,
    result: Exported,
) -> dict[str, list[Any]]:
    """Return the episodes or the rows of each side of the split, and account for them."""
    redact = Redactor(settings.redact)
    tools = _read_tools(settings.tools) if settings.tools else []
    episodes = [_with_tools(episode, tools) for episode in all_episodes(source, settings)]
    if kind != "episodes":
        episodes = list(map(as_rated, episodes))
    result.episodes, result.redacted = len(episodes), redact.matches
    episodes = _judged(episodes, judge, settings.judge, result) if judge else episodes
    held = [held_out(episode, settings.test_share, settings.seed) for episode in episodes]
    with_ids = _steps_with_ids(episodes)
    episodes = list(map(redact, episodes)) if settings.redact else episodes
    episodes = episodes if settings.keep_credentials else _masked(episodes, result)
    test = {id(episode) for episode in compress(episodes, held)}
    made: list[tuple[Episode, Any]] = [(episode, episode) for episode in episodes]
    if kind == "episodes":
        lost = with_ids - _steps_with_ids(episodes)
        result.dropped["steps' token ids, which would spell the hidden text"] += lost
    else:
        made = dataset(episodes, kind, settings, result)
    return _split(made, test, bool(settings.test_share))


def _settings(given: Mapping[str, Any]) -> tuple[ExportSettings, Judge | None]:
    """Return the command's settings, and any judge with its own."""
    if (name := given.get("judge", "none")) == "none":
        return ExportSettings.checked(given), None
    judge = load(_USUAL_JUDGE if name == "auto" else str(name), "judge", JUDGES)
    if resources_of(judge):
        raise InputError(f"the judge {name} needs a model: run `perstep judge` first")
    offered, ours = settings_of(judge, inputs=1), ExportSettings.model_fields
    require_known(given, {*ours, *offered})
    chosen = choose(offered, {key: given[key] for key in offered if key in given})
    own = {key: value for key, value in given.items() if key.partition(".")[0] in ours}
    return ExportSettings.checked(own), partial(judge, **chosen)


def _judged(episodes: list[Episode], judge: Judge, name: str, result: Exported) -> list[Episode]:
    """Run the judge. "auto" runs only on a log with reference actions and no verdicts on them."""
    if name == "auto":
        name = _USUAL_JUDGE
        sources = {entry.source for e in episodes for step in e.steps for entry in step.feedback}
        if name in sources or not any(_lists_calls(e.reference) for e in episodes):
            return episodes
        result.notes.append(
            "Calls were judged by the log's reference; --set judge=none skips that."
        )
    return add_feedback(episodes, judge, name.rpartition(":")[2])[0]


def _lists_calls(reference: Any) -> bool:
    match reference:
        case {"actions": [{"name": _}, *_]}:
            return True
    return False


def _files(out: Path | None, source: Source, settings: ExportSettings) -> dict[str, Path]:
    """Name the files to write, none of which may be an input."""
    if out is None:
        return {}
    others = [settings.tools] if settings.tools else []
    check_out(out, source, *others)
    files = {"train": out}
    if settings.test_share:
        files["test"] = out.with_suffix(f".test{out.suffix}")
        check_out(files["test"], source, *others)
    return files


def _read_tools(path: Path) -> list[Tool]:
    """Read a list of schemas in OpenAI's or Anthropic's shape, alone or under the key "tools"."""
    text = read_bytes(path.expanduser())
    try:
        listed = parse_json(text)
        tools = tool_schemas(listed.get("tools") if isinstance(listed, dict) else listed)
    except ValueError as error:
        raise InputError(f"{path}: not a JSON list of tool schemas: {error}") from error
    if not tools or not all(map(_name, tools)):
        raise InputError(f"{path}: expected a list of tool schemas, each with a name")
    return tools


def _with_tools(episode: Episode, tools: list[Tool]) -> Episode:
    """Add the schemas that an episode lacks."""
    known = set(map(_name, episode.tools))
    more = [tool for tool in tools if _name(tool) not in known]
    return episode.model_copy(update={"tools": episode.tools + more}) if more else episode


def _name(tool: Tool) -> str | None:
    function = tool.get("function", tool)
    return function.get("name") if isinstance(function, dict) else None


def _masked(episodes: list[Episode], result: Exported) -> list[Episode]:
    masked = list(map(masked_episode, episodes))
    result.credentials = sum(count for _, count in masked)
    return [episode for episode, _ in masked]


def _steps_with_ids(episodes: list[Episode]) -> int:
    return sum(step.tokens is not None for episode in episodes for step in episode.steps)


def _split(made: list[tuple[Episode, Any]], test: set[int], both: bool) -> dict[str, list[Any]]:
    """Put each row on the side of its episode."""
    split: dict[str, list[Any]] = {"train": [], "test": []} if both else {"train": []}
    for episode, row in made:
        split["test" if id(episode) in test else "train"].append(row)
    if empty := [side for side, part in split.items() if not part]:
        raise InputError(
            f"no task with rows fell in the {empty[0]} split, so nothing was written; "
            "change test_share or seed"
        )
    return split
