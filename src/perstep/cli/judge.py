"""The commands that judge a log's steps, and that blame its failures."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Column
from rich.text import Text

from perstep import api
from perstep.api import judging
from perstep.cli.options import AsJson, Log, Set, app, given
from perstep.cli.text import columns, excerpt, say, stdout
from perstep.episode import Episode
from perstep.errors import InputError
from perstep.formats.ratings import SUFFIX
from perstep.formats.reading import take_reading
from perstep.formats.sources import listing
from perstep.judges import RULES
from perstep.judges.blame import CANNOT_TELL, Blame
from perstep.judges.reference import has_reference

MOST_EPISODES = 200
MOST_LINES = 3
MOST_TOOLS = 2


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
    if out and _is_read(out, log):
        raise InputError(
            f"{out} is the log being read, which is never changed: choose another --out"
        )
    settings, names = given(pairs), list(dict.fromkeys(names or RULES))
    episodes, assumed = judging.judge(read_log(log, settings), names, settings)
    if out:
        api.write(episodes, out)
    table = columns("judge", *_numbers("verdicts", "negative", "episodes with a negative"))
    for source in map(judging.source_of, names):
        scores = [judging.scores(episode, source) for episode in episodes]
        bad = [sum(score < 0 for score in row) for row in scores]
        marked = f"{sum(map(bool, bad))} of {len(episodes)}"
        table.add_row(excerpt(source), str(sum(map(len, scores))), str(sum(bad)), marked)
    stdout.print(table)
    if "reference" in names and (bare := _without_reference(episodes)):
        say(f"{bare} episodes have no reference actions, outputs or answer to compare with.")
    say_assumed(assumed)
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
    settings = given(pairs)
    episodes = read_log(log, settings)
    failures, suspects, false_alarms, assumed = judging.blame(episodes, names or [], settings)
    unscored = sum(e.success is None and e.status != "failed" for e in episodes)
    if as_json:
        report = {
            "episodes": len(episodes),
            "failed": len(failures),
            "unscored": unscored,
            "false_alarms": false_alarms,
            "causes": _causes(failures),
            "failures": [_entry(episodes, answer) for answer in failures],
            "suspects": [_entry(episodes, answer) for answer in suspects],
            "assumed_state_changing": assumed,
        }
        print(json.dumps(report, indent=2))
        return
    if unscored < len(episodes):
        _show(episodes, failures, f"{len(failures)} of {len(episodes)} episodes failed.")
    if unscored:
        heading = f"{unscored} episodes have no outcome. Something looks wrong in {len(suspects)}."
        _show(episodes, suspects, heading)
    if false_alarms:
        successes = sum(bool(episode.success) for episode in episodes)
        say(f"False alarms: {false_alarms} of {successes} successes differ from the reference too.")
    if any(answer.shows == "symptom" for answer in (*failures, *suspects)):
        say("A symptom is where a failure showed. Its cause may lie earlier.")
    if any(answer.cause == CANNOT_TELL for answer in failures) and _without_reference(episodes):
        say("The rules tell most from reference actions, or from successful trials of the task.")
    say_assumed(assumed)


def read_log(log: str, settings: dict[str, Any]) -> list[Episode]:
    """Return a log's episodes, and take the settings of reading out of `settings`."""
    if not (episodes := api.read(log, **take_reading(settings))):
        raise InputError(f"{log}: the file holds no episodes")
    return episodes


def say_assumed(tools: Sequence[str] | None) -> None:
    if tools is not None:
        listed = ", ".join(excerpt(tool).plain for tool in tools) or "no tool"
        say(f"Assumed to change state: {listed}. To correct it: --set state_changing=NAME,GLOB")


def _is_read(out: Path, log: str) -> bool:
    return out.exists() and any(f.exists() and f.samefile(out) for f in listing(log, SUFFIX).files)


def _without_reference(episodes: Sequence[Episode]) -> int:
    return sum(not has_reference(episode) for episode in episodes)


def _causes(answers: Sequence[Blame]) -> dict[str, int]:
    return dict(Counter(answer.cause for answer in answers).most_common())


def _entry(episodes: Sequence[Episode], answer: Blame) -> dict[str, Any]:
    return {"id": episodes[answer.index].id, "task": episodes[answer.index].task} | asdict(answer)


def _numbers(*headers: str) -> list[Column]:
    return [Column(header, justify="right") for header in headers]


def _show(episodes: Sequence[Episode], answers: Sequence[Blame], heading: str) -> None:
    """Print the answers, and last, where the eye rests, the count of their causes."""
    told = [answer for answer in answers if answer.cause != CANNOT_TELL]
    for answer in told[:MOST_EPISODES]:
        _show_one(episodes, answer)
    if len(told) > MOST_EPISODES:
        say(f"And {len(told) - MOST_EPISODES} more, which --json lists.")
    if untold := [_name(episodes, answer) for answer in answers if answer.cause == CANNOT_TELL]:
        stdout.print(Text.assemble("Cannot tell: ", excerpt(", ".join(untold))), soft_wrap=True)
    say("\n" * bool(answers) + heading)
    table = columns("cause", *_numbers("episodes", "share"), "most often in")
    for cause, count in _causes(answers).items():
        tools = Counter(a.tool for a in answers if a.cause == cause and a.tool)
        often = ", ".join(f"{excerpt(tool)} {n}" for tool, n in tools.most_common(MOST_TOOLS))
        table.add_row(excerpt(cause), str(count), f"{count / len(answers):.0%}", Text(often))
    if answers:
        stdout.print(table, "")


def _name(episodes: Sequence[Episode], answer: Blame) -> str:
    return episodes[answer.index].id or f"episode {answer.index + 1}"


def _show_one(episodes: Sequence[Episode], answer: Blame) -> None:
    steps = len(episodes[answer.index].steps)
    place = "" if answer.step is None else f", step {answer.step + 1} of {steps}"
    basis = ", by ".join(excerpt(word).plain for word in (answer.shows, answer.judge) if word)
    title = Text.assemble(
        (excerpt(_name(episodes, answer)).plain, "bold"),
        f"{place}: ",
        (excerpt(answer.cause).plain, "red"),
        (f" ({basis})" if basis else "", "dim"),
    )
    stdout.print(title, soft_wrap=True)
    stdout.print(Text.assemble("    ", excerpt(answer.why)), soft_wrap=True)
    lines = [line for line in answer.evidence.splitlines() if line.strip()]
    more = [f"and {len(lines) - MOST_LINES} more"] * (len(lines) > MOST_LINES)
    for line in lines[:MOST_LINES] + more:
        stdout.print(Text.assemble("    ", excerpt(line), style="dim"), soft_wrap=True)
