"""The command that measures a log."""

import json
from pathlib import Path
from typing import Annotated

import typer

from perstep.cli.options import AsJson, Log, Set, app, given
from perstep.console import stderr
from perstep.errors import InputError
from perstep.formats.reading import stream


@app.command("eval")
def evaluate(
    log: Log,
    other_log: Annotated[
        str | None, typer.Argument(help="A later log of the same tasks, to compare with the first.")
    ] = None,
    as_json: AsJson = False,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1 if success surely fell.")
    ] = False,
    figure: Annotated[
        Path | None, typer.Option("--plot", help="Draw the curves in a .png, .svg or .pdf file.")
    ] = None,
    pairs: Set = None,
) -> None:
    """Measure success, reliability and cost, or compare two logs task by task."""
    from perstep.cli import show_eval
    from perstep.evaluate import plot
    from perstep.evaluate.compare import compare
    from perstep.evaluate.report import EvalSettings, facts_of, report

    settings = EvalSettings.checked(given(pairs))
    if other_log is None and (fail_on_regression or settings.tolerance):
        raise InputError("a regression needs two logs: perstep eval BEFORE AFTER")
    if log == other_log == "-":
        raise InputError("only one of the logs can come from standard input")
    if figure:
        plot.check(figure)
    sources = {"before": log} | ({} if other_log is None else {"after": other_log})
    with stderr.status("Measuring"):
        logs = {side: facts_of(stream(name, settings), settings) for side, name in sources.items()}
        if empty := [sources[side] for side, facts in logs.items() if not facts.tasks]:
            raise InputError(f"{empty[0]}: the log holds no episodes")
        reports = {side: report(facts, settings) for side, facts in logs.items()}
    change = None if other_log is None else compare(**logs, tolerance=settings.tolerance)
    if figure:
        plot.plot(reports, figure)
    if as_json:
        each = {side: result.model_dump(mode="json") for side, result in reports.items()}
        print(json.dumps(change.model_dump() | each if change else each["before"], indent=2))
    elif change:
        show_eval.comparison(change, reports, sources)
    else:
        show_eval.summary(reports["before"], settings)
    if change and change.regression and fail_on_regression:
        raise typer.Exit(1)
