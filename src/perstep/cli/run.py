"""The command that plays episodes."""

from pathlib import Path
from typing import Annotated

import typer

from perstep import api
from perstep.cli import show
from perstep.cli.options import Agent, Env, MaxCost, Model, Seed, Set, app, given


@app.command()
def run(
    env: Env = None,
    agent: Agent = None,
    model: Model = None,
    tasks: Annotated[int | None, typer.Option(help="How many tasks.", show_default="16")] = None,
    samples: Annotated[int | None, typer.Option(help="Episodes a task.", show_default="1")] = None,
    seed: Seed = None,
    out: Annotated[Path | None, typer.Option(help="A new file for the log.")] = None,
    max_cost: MaxCost = None,
    pairs: Set = None,
) -> None:
    """Play episodes, without learning."""
    settings = given(
        pairs,
        env=env,
        agent=agent,
        max_cost=max_cost,
        model=model,
        tasks=tasks,
        samples=samples,
        seed=seed,
    )
    show.played(api.run(env=settings.pop("env", None), out=out, **settings), out)
