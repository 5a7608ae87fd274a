"""The command that plays episodes."""

from pathlib import Path
from typing import Annotated

import typer

from perstep import api
from perstep.api.running import estimate
from perstep.cli import show
from perstep.cli.options import (
    Agent,
    Env,
    Force,
    Judge,
    MaxCost,
    Model,
    Search,
    Seed,
    Set,
    app,
    given,
    main_settings,
)
from perstep.core.settings import RunSettings


@app.command(
    epilog=main_settings(
        RunSettings,
        "environments",
        temperature="0 takes the likeliest token.",
        max_tokens="The limit on one reply.",
        max_steps="The limit on one episode.",
        history="How many earlier turns the model sees.",
        instructions="Text to add to the system prompt.",
        concurrency="The episodes that are played at once.",
    )
)
def run(
    env: Env = None,
    agent: Agent = None,
    model: Model = None,
    tasks: Annotated[int | None, typer.Option(help="How many tasks.", show_default="16")] = None,
    samples: Annotated[int | None, typer.Option(help="Episodes a task.", show_default="1")] = None,
    search: Search = None,
    judge: Judge = None,
    seed: Seed = None,
    out: Annotated[Path | None, typer.Option(help="A new file for the log.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Play only what --out lacks, and what failed.")
    ] = False,
    force: Force = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate tokens and cost, and play nothing.")
    ] = False,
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
        search=search,
        judge=judge,
        seed=seed,
    )
    if dry_run:
        show.estimated(estimate(out=out, resume=resume, force=force, **settings))
    else:
        show.played(api.run(out=out, resume=resume, force=force, **settings), out)
