"""The app, and the flags that commands share. The work is done in `perstep.api`."""

import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic import BaseModel

from perstep.core.console import stderr
from perstep.core.episode import Episode, canonical
from perstep.core.errors import InputError
from perstep.core.outputs import claim
from perstep.formats import native
from perstep.formats.reading import ReadSettings, all_episodes, check_out, files_of, take_reading

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Env = Annotated[
    str | None, typer.Option(help="A built-in one, such as frozen-lake, or file.py:Name.")
]
Agent = Annotated[
    str | None,
    typer.Option(help="In place of --env, a program with its own loop: file.py:run, or a command."),
]
MaxCost = Annotated[float | None, typer.Option(help="Stop before servers cost more than this.")]
Model = Annotated[
    str | None,
    typer.Option(
        help="A hub name, a folder, a run folder or a server's URL.",
        show_default="SmolLM2-135M-Instruct",
    ),
]
MethodName = Annotated[
    str | None,
    typer.Option(
        help="A name from `perstep methods`, or a recipe file.",
        show_default="auto to train; on a log, graph, or prm to train",
    ),
]
Search = Annotated[
    str | None, typer.Option(help="Steer the model: a search such as best-of-n, or file.py:name.")
]
Judge = Annotated[
    str | None,
    typer.Option(help="What steers the search: a judge, a reward model's run, or file.py:name."),
]
Seed = Annotated[int | None, typer.Option(help="Decides tasks and draws.", show_default="0")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting. Repeatable."),
]
Log = Annotated[str, typer.Argument(help="A file, a folder, a glob, or - for standard input.")]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="Only the episodes with, say, model=gpt-4o, tool=refund* or 'steps>20'. Repeatable.",
    ),
]
By = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="Group by model, or another key from `perstep describe`."),
]
Out = Annotated[Path | None, typer.Option(help="The JSON Lines file to write.")]
Force = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.callback(invoke_without_command=True)
def perstep(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train and evaluate multi-turn LLM agents, with credit for each step."""
    if show_version:
        print(version("perstep"))
        raise typer.Exit


def given(pairs: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Return the `--set` pairs and the flags that were given. A value is TOML, or else text."""
    settings: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {pair!r}")
        if key in ("config", "force", "out", "resume"):
            raise InputError(f"{key} is not a setting; see --help")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text
    return settings | {key: value for key, value in flags.items() if value is not None}


def read_log(log: str, settings: dict[str, Any]) -> list[Episode]:
    """Return a log's episodes, and take the settings of reading out of `settings`."""
    return all_episodes(log, ReadSettings.checked(take_reading(settings)))


@contextmanager
def copying(log: str, out: Path | None, force: bool) -> Iterator[Callable[[list[Episode]], None]]:
    """Own `out`, if there is one, and yield what writes a changed copy of the log to it."""
    if not out:
        yield lambda episodes: None
        return
    check_out(out, log)
    sources = files_of(log)
    with claim(out, force=force):
        yield lambda episodes: native.write(episodes, out, like=sources)


def fail(cause: str) -> NoReturn:
    """End a command that ran, but got nothing done."""
    stderr.print(f"error: {cause}", style="red")
    raise typer.Exit(1)


def main_settings(model: type[BaseModel] | None, guide: str, **meanings: str) -> str:
    """Return the end of a command's help: its main settings, and where to read of the others.

    Defaults are shown from the `model`, for a command that imports its settings at once.
    """
    lines = []
    for key, meaning in meanings.items():
        default = model and model.model_fields[key].default
        shown = f" ({canonical(default)})" if isinstance(default, int | float | str) else ""
        lines.append(f"{key}{shown}: {meaning}")
    more = (
        f"`perstep docs {guide}` is the guide, and `perstep docs reference/settings` has them all."
    )
    return "\n\n".join(["Main settings, for --set KEY=VALUE:", *lines, more])
