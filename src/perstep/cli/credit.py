"""The commands about credit methods."""

import json
from typing import Annotated

import typer

from perstep import api
from perstep.api import logs
from perstep.cli import show
from perstep.cli.options import (
    AsJson,
    Env,
    Log,
    MaxCost,
    MethodName,
    Out,
    Set,
    app,
    given,
    read_log,
)
from perstep.errors import InputError
from perstep.recipes.method import Method
from perstep.recipes.schema import builtin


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
    pairs: Set = None,
) -> None:
    """Give each step of a log an advantage."""
    settings = given(pairs, method=method, model=model, env=env, max_cost=max_cost)
    name = str(settings.pop("method", "graph"))
    episodes = read_log(log, settings, out)
    episodes, metrics = logs.credit(episodes, name, settings)
    if out:
        api.write(episodes, out)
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
        | {"settings": Method(recipe, learns=False).choose({})}
        for recipe in builtin()
    ]
    if as_json:
        print(json.dumps(listed, indent=2))
    else:
        show.methods(listed)
