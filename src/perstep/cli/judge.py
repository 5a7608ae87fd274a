"""The commands that judge a log's steps, and that blame its failures."""

import json
from typing import Annotated

import typer

from perstep.cli.options import (
    AsJson,
    By,
    Env,
    Force,
    Log,
    MaxCost,
    Out,
    Set,
    Where,
    app,
    copying,
    fail,
    given,
    main_settings,
    read_log,
)
from perstep.cli.text import say
from perstep.core.registry import JUDGES
from perstep.formats.reading import ReadSettings, take_reading
from perstep.judges.rules import RULES

_Model = Annotated[
    str | None,
    typer.Option(help="The model that judges use: a hub name, a folder or a server's URL."),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only estimate a server's calls, tokens and cost.")
]
_KINDS = {
    "Language models": "llm",
    "Measurements": "measured",
    "Fitted or published": "fitted",
    "Trained": "learned",
}


def _listing() -> str:
    """Return the judges by the package that holds them. The others are rules."""
    kinds = {
        kind: [name for name, path in JUDGES.items() if f".judges.{package}." in path]
        for kind, package in _KINDS.items()
    }
    rules = [name for name in JUDGES if not any(name in names for names in kinds.values())]
    lines = (f"{kind}: {', '.join(names)}" for kind, names in ({"Rules": rules} | kinds).items())
    return "\n\n".join([*lines, "`perstep docs judges` says which to use."])


@app.command(epilog=_listing())
def judge(
    log: Log,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--judge",
            metavar="NAME",
            help="One of those below, or your own as file.py:name. Repeatable.",
            show_default=f"{', '.join(RULES)}; with --model, hindsight",
        ),
    ] = None,
    model: _Model = None,
    env: Env = None,
    max_cost: MaxCost = None,
    dry_run: DryRun = False,
    out: Out = None,
    force: Force = False,
    where: Where = None,
    pairs: Set = None,
) -> None:
    """Add judges' feedback to the steps of a log."""
    from perstep.api import judging
    from perstep.cli import show_blame

    settings = given(
        pairs, model=model, env=env, max_cost=max_cost, dry_run=dry_run or None, where=where
    )
    usual = [judging.READER] if judging.has_model(settings) else RULES
    names = list(dict.fromkeys(names or usual))
    with copying(log, out, force) as write:
        episodes, assumed = judging.judge(read_log(log, settings), names, settings)
        if dry_run:
            return
        if has_verdicts := judging.has_verdicts(episodes, names):
            write(episodes)
    show_blame.judged(episodes, names)
    if not has_verdicts:
        fail(f"no verdict from {', '.join(names)}, so nothing was written")
    show_blame.assumed(assumed)
    say(f"Wrote {out}" if out else "Give --out FILE to keep the feedback.")
    require_verdicts(judging.failed_judges(episodes, names))


@app.command(
    epilog=main_settings(
        ReadSettings,
        "blame",
        format="The log's format, if it is not to be detected.",
        fields="A field map, for a layout of your own.",
        skip_bad="Skip and count the records that cannot be read.",
    )
)
def blame(
    log: Log,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--judge",
            metavar="NAME",
            help="A judge to ask first, or a source of feedback in the log to put first, such as a "
            "scan. Repeatable.",
            show_default="with --env, replay; else with --model, root_cause",
        ),
    ] = None,
    model: _Model = None,
    env: Env = None,
    max_cost: MaxCost = None,
    dry_run: DryRun = False,
    list_all: Annotated[
        bool, typer.Option("--all", help="Explain every failure, not just ten examples.")
    ] = False,
    as_json: AsJson = False,
    where: Where = None,
    by: By = None,
    pairs: Set = None,
) -> None:
    """Find where each failed episode went wrong, and count the causes."""
    from perstep.api import judging
    from perstep.cli import show_blame

    settings = given(
        pairs, model=model, env=env, max_cost=max_cost, dry_run=dry_run or None, where=where
    )
    reading = ReadSettings.checked(take_reading(settings))
    whole, places = judging.read_selected(log, reading)
    episodes = [whole[place] for place in places]
    values = judging.values_by(episodes, by) if by else None
    result = judging.blame(whole, names or [], settings, places if reading.where else None)
    if dry_run:
        return
    groups = None if values is None else judging.groups_of(result, values)
    if as_json:
        print(json.dumps(show_blame.report(episodes, result, groups), indent=2))
    else:
        show_blame.blamed(episodes, result, list_all)
        show_blame.assumed(result.assumed)
        if by and groups:
            show_blame.grouped(by, groups)
    require_verdicts(result.failed_judges)


def require_verdicts(failed_judges: list[str]) -> None:
    if failed_judges:
        fail(f"no verdict from {', '.join(failed_judges)}: each one is missing")
