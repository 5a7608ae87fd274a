"""The command that compares methods."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Column

from perstep import api
from perstep.api.contestants import short_name
from perstep.cli.options import Agent, AsJson, Env, Model, Set, app, given, main_settings
from perstep.cli.text import columns, counted, excerpt, say, stdout
from perstep.core.errors import InputError
from perstep.core.settings import TrainSettings
from perstep.evaluate.learning_curves import Comparison, Mean

_OWN_SETTING = re.compile(r"\s+(?=[\w.]+=)")


@app.command(
    epilog=main_settings(
        TrainSettings,
        "comparing",
        tasks="The tasks of an update.",
        samples="The episodes of each task, which form a group.",
        learning_rate="With --trials, the middle of the rates that are tried.",
        eval_episodes="The episodes of a held-out evaluation, of which a run has five.",
    )
)
def compare(
    runs: Annotated[
        list[Path] | None, typer.Argument(help="In place of --method, finished run folders.")
    ] = None,
    env: Env = None,
    agent: Agent = None,
    model: Model = None,
    method: Annotated[
        list[str] | None,
        typer.Option(help="A method, and any settings of its own: 'gigpo gamma=0.8'. Repeatable."),
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many runs each method gets.")] = 3,
    updates: Annotated[int | None, typer.Option(help="How many batches a run learns from.")] = None,
    trials: Annotated[int, typer.Option(help="Tuning runs for each method, on other tasks.")] = 0,
    tune: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=[A,B]", help="Values to try besides learning rates. Repeatable."),
    ] = None,
    own_losses: Annotated[
        bool, typer.Option("--own-losses", help="Leave each method its paper's loss.")
    ] = False,
    target: Annotated[
        float | None,
        typer.Option(help="The result to count costs up to.", show_default="80% of the best gain"),
    ] = None,
    on: Annotated[str, typer.Option(help="Curves of held-out or training tasks.")] = "held-out",
    workers: Annotated[int, typer.Option(help="Runs to train side by side, on Ray.")] = 0,
    out: Annotated[
        Path | None, typer.Option(help="A folder, new or to continue.", show_default="runs/...")
    ] = None,
    as_json: AsJson = False,
    pairs: Set = None,
) -> None:
    """Train methods on the same tasks and seeds, and compare the rest with the first."""
    methods = dict(map(_with_settings, method or ()))
    if len(methods) < len(method or ()):
        raise InputError("two of the methods have the same name")
    options: dict[str, Any] = {"seeds": seeds, "trials": trials, "tune": given(tune), "on": on}
    options |= {"same_loss": not own_losses, "target": target, "workers": workers}
    settings = given(pairs, env=env, agent=agent, model=model, updates=updates)
    if flag := settings.keys() & {*options, "methods", "runs"}:
        raise InputError(f"{min(flag)} is not a setting; see --help")
    comparison = api.compare(methods, runs=runs or (), out=out, **options, **settings)
    if as_json:
        print(comparison.model_dump_json(indent=2))
    else:
        show(comparison)


def _with_settings(text: str) -> tuple[str, dict[str, Any]]:
    method, *pairs = _OWN_SETTING.split(text.strip())
    return " ".join([short_name(method), *pairs]), given(pairs, method=method)


def show(comparison: Comparison) -> None:
    """Print the results, and then what it cost to reach the target."""
    is_rate, first = comparison.measure.endswith("success"), next(iter(comparison.methods))
    level, change = ("{:.0%}", "{:+.0%}") if is_rate else ("{:.3g}", "{:+.3g}")
    say(f"\n{comparison.measure.capitalize()}, with 95% intervals over seeds.")
    table = columns(
        "", Column("seeds", justify="right"), "before", "after", Column(excerpt(f"less {first}"))
    )
    for name, result in comparison.methods.items():
        before = level.format(result.before.value)
        figures = (
            _spelt(result.after, level.format, is_rate),
            _spelt(result.difference, change.format),
        )
        table.add_row(excerpt(name), str(len(result.seeds)), before, *figures)
    stdout.print(table)
    if comparison.target is None:
        say("No method ended above its start, so there is no target to count costs up to.")
        return
    say(f"\nTo reach {level.format(comparison.target)}. A miss counts at its whole cost.")
    table = columns(
        "",
        "missed",
        "episodes",
        "tokens",
        "minutes",
        Column(excerpt(f"{first}'s episodes over these")),
    )
    for name, result in comparison.methods.items():
        spent = {cost: mean.value for cost, mean in result.to_target.items()}
        table.add_row(
            excerpt(name),
            str(result.missed),
            *(f"{spent[cost]:,.0f}" if cost in spent else "" for cost in ("episodes", "tokens")),
            f"{spent['seconds'] / 60:.1f}" if "seconds" in spent else "",
            _spelt(result.speedup.get("episodes"), "{:.2f}x".format),
        )
    stdout.print(table)
    if (fewest := min(len(result.seeds) for result in comparison.methods.values())) < 3:
        say(f"With {counted(fewest, 'seed')}, a difference may well be chance.")


def _spelt(mean: Mean | None, spell: Callable[[float], str], is_rate: bool = False) -> str:
    if mean is None or mean.interval is None:
        return "" if mean is None else spell(mean.value)
    low, high = (min(1.0, max(0.0, end)) if is_rate else end for end in mean.interval)
    return f"{spell(mean.value)} ({spell(low)} to {spell(high)})"
