"""The commands that put a model in an environment."""

from pathlib import Path
from typing import Annotated

import typer

from perstep import api
from perstep.cli import show
from perstep.cli.options import Env, MethodName, Model, Seed, Set, app, given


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
    settings = given(pairs, env=env, model=model, method=method, updates=updates, seed=seed)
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
    settings = given(pairs, env=env, model=model, tasks=tasks, samples=samples, seed=seed)
    show.played(api.run(env=settings.pop("env", None), out=out, **settings), out)
