"""The commands about credit methods."""

import json
from typing import Annotated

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
    read_log,
)
from perstep.core.errors import InputError
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe_files import builtin


@app.command()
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
    as_json: AsJson = False,
    pairs: Annotated[list[str] | None, typer.Option("--set", hidden=True)] = None,
) -> None:
    """List the methods, with their settings."""
    if pairs:
        raise InputError(f"unknown setting {pairs[0].partition('=')[0]!r}: this command has none")
    listed = [
        recipe.model_dump(exclude={"stages"})
        | {"settings": Pipeline(recipe, learns=False).choose({})}
        for recipe in builtin()
    ]
    if as_json:
        print(json.dumps(listed, indent=2))
    else:
        show.methods(listed)
