"""What judges found and what is to blame, for a person to read or as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain, islice, zip_longest
from typing import Any

from rich.table import Column
from rich.text import Text

from perstep.api.judging import TRACER, Blamed, feedback_from, scores
from perstep.api.panel import source_of
from perstep.cli.text import MOST_CHARACTERS, columns, counted, excerpt, say, stdout
from perstep.core.episode import Episode
from perstep.judges.blame import CANNOT_TELL, Blame
from perstep.judges.finding import quote
from perstep.judges.reference import has_reference
from perstep.judges.rules import RULES

MOST_EPISODES = 10
MOST_LINES = 3
MOST_TOOLS = 2


def judged(episodes: Sequence[Episode], names: Sequence[str]) -> None:
    table = columns(
        "judge", *_numbers("verdicts", "missing", "negative", "episodes with a negative")
    )
    for source in map(source_of, names):
        rows = [scores(episode, source) for episode in episodes]
        bad = [sum(score < 0 for score in row) for row in rows]
        marked = f"{sum(map(bool, bad))} of {len(episodes)}"
        lost = sum("missing" in f.meta for e in episodes for f in feedback_from(e, source))
        given = sum(map(len, rows))
        table.add_row(excerpt(source), str(given), str(lost), str(sum(bad)), marked)
    stdout.print(table)
    if "reference" in names and (bare := _without_reference(episodes)):
        say(f"{bare} episodes have no reference actions, outputs or answer to compare with.")


def blamed(episodes: Sequence[Episode], result: Blamed, list_all: bool) -> None:
    failures, suspects, false_alarms, *_ = result
    unscored = _unscored(episodes)
    if unscored < len(episodes):
        heading = f"{len(failures):,} of {counted(len(episodes), 'episode')} failed."
        _show(episodes, failures, heading, list_all)
    if unscored:
        have = "has" if unscored == 1 else "have"
        found = f"Something looks wrong in {len(suspects):,}" if suspects else "Nothing looks wrong"
        heading = f"{counted(unscored, 'episode')} {have} no outcome. {found}."
        _show(episodes, suspects, heading, list_all)
    if traced := sum(answer.judge == TRACER for answer in failures):
        say(f"The model named the cause of {traced:,} of the failures. It can be wrong.")
    if false_alarms:
        successes = sum(bool(episode.success) for episode in episodes)
        say(f"False alarms: {false_alarms} of {successes} successes differ from the reference too.")
        if false_alarms > successes / 2:
            say(
                "So do not trust these answers: check the references, and which tools change state."
            )
    if any(answer.shows == "symptom" for answer in (*failures, *suspects)):
        say("A symptom is where a failure showed. Its cause may lie earlier.")
    if any(answer.cause == CANNOT_TELL for answer in failures) and _without_reference(episodes):
        say("The rules tell most from reference actions, or from successful trials of the task.")


def unheard(episodes: Sequence[Episode], names: Sequence[str]) -> None:
    """Point to the faults that the log holds already, if no judge was named."""
    entries = (entry for episode in episodes for step in episode.steps for entry in step.feedback)
    if not names and (sources := {f.source for f in entries if (f.score or 0) < 0} - {*RULES}):
        say(f"The log has faults from {excerpt(min(sources))}: to blame by it, give it as --judge.")


def report(episodes: Sequence[Episode], result: Blamed) -> dict[str, Any]:
    return {
        "episodes": len(episodes),
        "unsuccessful": len(result.failures),
        "unscored": _unscored(episodes),
        "false_alarms": result.false_alarms,
        "causes": _causes(result.failures),
        "failures": [_entry(episodes, answer) for answer in result.failures],
        "suspects": [_entry(episodes, answer) for answer in result.suspects],
        "assumed_state_changing": result.assumed,
    }


def assumed(tools: Sequence[str] | None) -> None:
    if tools is not None:
        listed = ", ".join(excerpt(tool).plain for tool in tools) or "no tool"
        say(f"Assumed to change state: {listed}. To correct it: --set state_changing=NAME,GLOB")


def _unscored(episodes: Sequence[Episode]) -> int:
    return sum(episode.success is None and episode.status != "failed" for episode in episodes)


def _without_reference(episodes: Sequence[Episode]) -> int:
    return sum(not has_reference(episode) for episode in episodes)


def _causes(answers: Sequence[Blame]) -> dict[str, int]:
    return dict(Counter(answer.cause for answer in answers).most_common())


def _entry(episodes: Sequence[Episode], answer: Blame) -> dict[str, Any]:
    return {"id": episodes[answer.index].id, "task": episodes[answer.index].task} | asdict(answer)


def _numbers(*headers: str) -> list[Column]:
    return [Column(header, justify="right") for header in headers]


def _show(
    episodes: Sequence[Episode], answers: Sequence[Blame], heading: str, list_all: bool
) -> None:
    """Print the answers, and last, where the eye rests, the count of their causes."""
    told = [answer for answer in answers if answer.cause != CANNOT_TELL]
    shown = told if list_all else _examples(told)
    for answer in shown:
        _show_one(episodes, answer)
    if len(told) > len(shown):
        say(f"And {len(told) - len(shown):,} more, which --all and --json list.")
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


def _examples(answers: Sequence[Blame]) -> list[Blame]:
    """Choose the first of each cause, commonest first, then the second of each, and so on."""
    by_cause = [[a for a in answers if a.cause == cause] for cause in _causes(answers)]
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_cause)))
    return sorted(islice(in_turn, MOST_EPISODES), key=lambda answer: answer.index)


def _name(episodes: Sequence[Episode], answer: Blame) -> str:
    return episodes[answer.index].id or f"episode {answer.index + 1}"


def _in_full(text: str) -> list[Text]:
    """Return a reason, which gets more room than an excerpt, in pieces that are safe to print."""
    starts = range(0, len(text := quote(text)), MOST_CHARACTERS)
    return [excerpt(text[start : start + MOST_CHARACTERS]) for start in starts]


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
    stdout.print(Text.assemble("    ", *_in_full(answer.why)), soft_wrap=True)
    if answer.symptom:
        stdout.print(Text.assemble("    It showed as: ", excerpt(answer.symptom)), soft_wrap=True)
    lines = [line for line in answer.evidence.splitlines() if line.strip()]
    more = [f"and {len(lines) - MOST_LINES} more"] * (len(lines) > MOST_LINES)
    for line in lines[:MOST_LINES] + more:
        stdout.print(Text.assemble("    ", excerpt(line), style="dim"), soft_wrap=True)
