"""The command that trains."""

from pathlib import Path
from typing import Annotated

import typer

from perstep import api
from perstep.cli import show
from perstep.cli.options import Agent, Env, MaxCost, MethodName, Model, Seed, Set, app, given


@app.command()
def train(
    config: Annotated[Path | None, typer.Argument(help="A TOML file of settings.")] = None,
    env: Env = None,
    agent: Agent = None,
    model: Model = None,
    method: MethodName = None,
    updates: Annotated[int | None, typer.Option(help="How many batches to learn from.")] = None,
    seed: Seed = None,
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="runs/...")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    max_cost: MaxCost = None,
    pairs: Set = None,
) -> None:
    """Train a model in an environment, and measure it on held-out tasks."""
    settings = given(
        pairs,
        env=env,
        agent=agent,
        max_cost=max_cost,
        model=model,
        method=method,
        updates=updates,
        seed=seed,
    )
    show.training(api.train(config, out=out, resume=resume, **settings))
