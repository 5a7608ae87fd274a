"""The commands about credit methods."""

import json
from inspect import Parameter
from typing import Annotated, Any

import typer

from perstep.api import logs
from perstep.cli import show
from perstep.cli.options import (
    AsJson,
    Env,
    Force,
    Log,
    MaxCost,
    MethodName,
    Out,
    Set,
    app,
    copying,
    fail,
    given,
    main_settings,
    read_log,
)
from perstep.core.errors import InputError
from perstep.formats.reading import ReadSettings
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe_files import builtin, find


@app.command(
    epilog=main_settings(
        ReadSettings,
        "credit",
        format="The log's format, if it is not to be detected.",
        fields="A field map, for a layout of your own.",
        skip_bad="Skip and count the records that cannot be read.",
    )
)
def credit(
    log: Log,
    method: MethodName = None,
    model: Annotated[
        str | None, typer.Option(help="A model with which the method's judges run, if it has any.")
    ] = None,
    env: Env = None,
    max_cost: MaxCost = None,
    out: Out = None,
    force: Force = False,
    pairs: Set = None,
) -> None:
    """Give each step of a log an advantage."""
    settings = given(pairs, method=method, model=model, env=env, max_cost=max_cost)
    name = str(settings.pop("method", "graph"))
    with copying(log, out, force) as write:
        episodes, metrics = logs.credit(read_log(log, settings), name, settings)
        if all(step.advantage is None for episode in episodes for step in episode.steps):
            fail(
                f"{name} gave no step an advantage: every episode failed, was filtered out, "
                "or lacks an outcome or a signal that the method reads"
            )
        write(episodes)
    show.credited(episodes, metrics, name, out)


@app.command()
def methods(
    name: Annotated[
        str | None, typer.Argument(help="Show this one alone, with its stages.")
    ] = None,
    as_json: AsJson = False,
    pairs: Annotated[list[str] | None, typer.Option("--set", hidden=True)] = None,
) -> None:
    """List the methods, with their settings."""
    if pairs:
        raise InputError(f"unknown setting {pairs[0].partition('=')[0]!r}: this command has none")
    listed = [
        recipe.model_dump(exclude={"stages"})
        | {"settings": _defaults(Pipeline(recipe, learns=False))}
        for recipe in ([find(name)] if name else builtin())
    ]
    if as_json:
        print(json.dumps(listed, indent=2))
    else:
        show.methods(listed)
    if name and not as_json:
        show.recipe(find(name))


def _defaults(method: Pipeline) -> dict[str, Any]:
    """Stages that differ in a setting are told apart. A setting that must be given has None."""
    defaults: dict[str, dict[str, Any]] = {}
    for slot in method.slots:
        for key, setting in slot.settings.items():
            default = None if setting.default is Parameter.empty else setting.default
            defaults.setdefault(key, {})[f"{slot.label}.{key}"] = default
    shown: dict[str, Any] = {}
    for key, by_stage in defaults.items():
        first, *others = by_stage.values()
        shown |= {key: first} if all(other == first for other in others) else by_stage
    return shown
