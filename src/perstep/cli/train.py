"""The command that trains."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Column

from perstep import api
from perstep.cli import show, show_model
from perstep.cli.options import (
    Agent,
    Env,
    MaxCost,
    MethodName,
    Model,
    Seed,
    Set,
    Where,
    app,
    fail,
    given,
    main_settings,
)
from perstep.cli.text import columns, counted, figure, say, stdout
from perstep.core.settings import TrainSettings
from perstep.trainer.report import evaluations
from perstep.trainer.run_folder import Fit, RunFolder, Summary, in_words


@app.command(
    epilog=main_settings(
        TrainSettings,
        "training",
        tasks="The tasks of an update.",
        samples="The episodes of each task, which form a group.",
        learning_rate="By default, it depends on LoRA and on the kind of action.",
        max_tokens="The limit on one reply.",
        max_steps="The limit on one episode.",
        thinking="Whether the model thinks before it answers.",
        lora_rank="0 trains all the weights.",
        eval_every="The updates between held-out evaluations.",
        eval_episodes="The episodes of such an evaluation.",
    )
)
def train(
    config: Annotated[Path | None, typer.Argument(help="A TOML file of settings.")] = None,
    env: Env = None,
    agent: Agent = None,
    data: Annotated[str | None, typer.Option(help="A log to learn from.")] = None,
    model: Model = None,
    method: MethodName = None,
    judge: Annotated[
        list[str] | None,
        typer.Option(help="A judge or a reward model's run, to reward steps. Repeatable."),
    ] = None,
    updates: Annotated[int | None, typer.Option(help="How many batches to learn from.")] = None,
    seed: Seed = None,
    out: Annotated[Path | None, typer.Option(help="A new folder.", show_default="runs/...")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    max_cost: MaxCost = None,
    where: Where = None,
    pairs: Set = None,
) -> None:
    """Train a model in an environment or on a log, and measure it on held-out tasks."""
    settings = given(
        pairs,
        env=env,
        agent=agent,
        data=data,
        max_cost=max_cost,
        model=model,
        method=method,
        judge=judge or None,
        updates=updates,
        seed=seed,
        where=where,
    )
    summary = api.train(config, out=out, resume=resume, **settings)
    (_show_fit if isinstance(summary.after, Fit) else show.training)(summary)
    if summary.failure:
        fail(summary.failure)
    if summary.collapsed and not summary.best_update:
        say("Training made the model worse, so the run's model is the one that it started from.")
    else:
        show_model.uses(summary.out)


def _show_fit(summary: Summary) -> None:
    results = evaluations(RunFolder(summary.out), summary)
    fits = {update: fit for update, fit in results.items() if isinstance(fit, Fit)}
    first = fits[0].figures
    table = columns(Column("update", justify="right"), "loss", *map(in_words, first))
    for update, fit in fits.items():
        table.add_row(str(update), figure(fit.loss), *(str(fit.figures.get(n)) for n in first))
    if first:
        table.add_row("count", "", *(f"{found.count:,}" for found in first.values()), style="dim")
    held_out = counted(summary.after.episodes, "held-out episode")
    say(f"\nOn {held_out}" + ", with 95% intervals. Chance is 0.5." * bool(first))
    stdout.print(table)
    say(f"Trained for {summary.seconds / 60:.1f} minutes. The model and curve.png: {summary.out}")
