"""The commands that judge a log's steps, and that blame its failures."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from perstep import api
from perstep.cli.options import AsJson, Log, Set, app, given
from perstep.cli.text import say
from perstep.episode import Episode
from perstep.errors import InputError
from perstep.formats.ratings import SUFFIX
from perstep.formats.reading import take_reading
from perstep.formats.storage.sources import listing
from perstep.judges import RULES


@app.command()
def judge(
    log: Log,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--judge",
            metavar="NAME",
            help="A judge, or your own as file.py:name. Repeatable.",
            show_default=", ".join(RULES),
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Where to write the result.")] = None,
    pairs: Set = None,
) -> None:
    """Add judges' feedback to the steps of a log."""
    from perstep.api import judging
    from perstep.cli import show_blame

    if out and _is_read(out, log):
        raise InputError(
            f"{out} is the log being read, which is never changed: choose another --out"
        )
    settings, names = given(pairs), list(dict.fromkeys(names or RULES))
    episodes, assumed = judging.judge(read_log(log, settings), names, settings)
    if out:
        api.write(episodes, out)
    show_blame.judged(episodes, names)
    show_blame.assumed(assumed)
    say(f"Wrote {out}" if out else "Give --out FILE to keep the feedback.")


@app.command()
def blame(
    log: Log,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--judge",
            metavar="NAME",
            help="A judge to ask before the built-in rules, or a source of feedback in the log, "
            "such as label or human. Repeatable.",
        ),
    ] = None,
    as_json: AsJson = False,
    pairs: Set = None,
) -> None:
    """Find where each failed episode went wrong, and count the causes."""
    from perstep.api import judging
    from perstep.cli import show_blame

    settings = given(pairs)
    episodes = read_log(log, settings)
    result = judging.blame(episodes, names or [], settings)
    if as_json:
        print(json.dumps(show_blame.report(episodes, result), indent=2))
    else:
        show_blame.blamed(episodes, result)
        show_blame.assumed(result.assumed)


def read_log(log: str, settings: dict[str, Any]) -> list[Episode]:
    """Return a log's episodes, and take the settings of reading out of `settings`."""
    if not (episodes := api.read(log, **take_reading(settings))):
        raise InputError(f"{log}: the file holds no episodes")
    return episodes


def _is_read(out: Path, log: str) -> bool:
    return out.exists() and any(f.exists() and f.samefile(out) for f in listing(log, SUFFIX).files)
