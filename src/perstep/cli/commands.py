"""The commands and their flags. The work is done in `perstep.api`."""

import json
import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from perstep import api
from perstep.api import logs
from perstep.cli import show
from perstep.errors import InputError
from perstep.recipes.method import Method
from perstep.recipes.schema import builtin

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Env = Annotated[str | None, typer.Option(help="frozen-lake, or your own as file.py:Name.")]
Model = Annotated[
    str | None,
    typer.Option(
        help="A hub name, a folder or a run folder.", show_default="SmolLM2-135M-Instruct"
    ),
]
MethodName = Annotated[
    str | None,
    typer.Option(help="A name from `perstep methods`, or a recipe file.", show_default="graph"),
]
Seed = Annotated[int | None, typer.Option(help="Decides tasks and draws.", show_default="0")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting of docs/settings.md. Repeatable."),
]


@app.callback(invoke_without_command=True)
def perstep(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train multi-turn LLM agents with credit for each step."""
    if show_version:
        print(version("perstep"))
        raise typer.Exit


@app.command()
def train(
    config: Annotated[Path | None, typer.Argument(help="A TOML file of settings.")] = None,
    env: Env = None,
    model: Model = None,
    method: MethodName = None,
    updates: Annotated[int | None, typer.Option(help="How many batches to learn from.")] = None,
    seed: Seed = None,
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="runs/...")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    pairs: Set = None,
) -> None:
    """Train a model in an environment, and measure it on held-out tasks."""
    settings = _settings(pairs, env=env, model=model, method=method, updates=updates, seed=seed)
    show.training(api.train(config, out=out, resume=resume, **settings))


@app.command()
def run(
    env: Env = None,
    model: Model = None,
    tasks: Annotated[int | None, typer.Option(help="How many tasks.", show_default="16")] = None,
    samples: Annotated[int | None, typer.Option(help="Episodes a task.", show_default="1")] = None,
    seed: Seed = None,
    out: Annotated[Path | None, typer.Option(help="A new file for the log.")] = None,
    pairs: Set = None,
) -> None:
    """Play episodes, without learning."""
    settings = _settings(pairs, env=env, model=model, tasks=tasks, samples=samples, seed=seed)
    show.played(api.run(env=settings.pop("env", None), out=out, **settings), out)


@app.command()
def credit(
    log: Annotated[Path, typer.Argument(help="A log, or a run folder.")],
    method: MethodName = None,
    out: Annotated[Path | None, typer.Option(help="Where to write the result.")] = None,
    pairs: Set = None,
) -> None:
    """Give each step of a log an advantage."""
    settings = _settings(pairs, method=method)
    name = str(settings.pop("method", "graph"))
    if not (episodes := api.read(log)):
        raise InputError(f"{log}: the file holds no episodes")
    episodes, metrics = logs.credit(episodes, name, settings)
    if out:
        api.write(episodes, out)
    show.credited(episodes, metrics, name, out)


@app.command()
def methods(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    pairs: Annotated[list[str] | None, typer.Option("--set", hidden=True)] = None,
) -> None:
    """List the methods, with their settings."""
    if pairs:
        raise InputError(f"unknown setting {pairs[0].partition('=')[0]!r}: this command has none")
    listed = [
        recipe.model_dump(exclude={"stages"})
        | {"settings": Method(recipe, learns=False).choose({})}
        for recipe in builtin()
    ]
    if as_json:
        print(json.dumps(listed, indent=2))
    else:
        show.methods(listed)


def _settings(pairs: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Return the `--set` pairs and the flags that were given. A value is TOML, or else text."""
    settings: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {pair!r}")
        if key in ("config", "out", "resume"):
            raise InputError(f"{key} is not a setting; see --help")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = text
    return settings | {key: value for key, value in flags.items() if value is not None}
