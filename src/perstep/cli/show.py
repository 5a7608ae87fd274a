"""Results for a person to read. Text from logs is only ever shown as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from perstep.episode import Episode, canonical, text_of
from perstep.evaluate.success import evaluate
from perstep.formats import native
from perstep.learn.folder import RunFolder, Summary
from perstep.learn.report import evaluations
from perstep.parts import Metrics
from perstep.rollout.groups import counts

MOST_STEPS = 20
MOST_CHARACTERS = 120

stdout = Console(markup=False, emoji=False, highlight=False)


def training(summary: Summary) -> None:
    folder = RunFolder(summary.out)
    curve = _table(Column("update", justify="right"), "held-out success", "", "return")
    for update, result in evaluations(folder, summary).items():
        bar = Bar(1, 0, result.success or 0, width=30, color="blue")
        curve.add_row(str(update), str(result), bar, _number(result.score))
    stdout.print("\nLearning curve", curve)
    for update in range(summary.updates, 0, -1):
        episodes = list(native.read(folder.episodes(update)))
        if any(step.advantage for episode in episodes for step in episode.steps):
            _transcript(max(episodes, key=_contrast))
            break
    _line(f"\nSuccess on {summary.after.episodes} held-out episodes, with 95% intervals:")
    _line(f"  before  {summary.before}\n  after   {summary.after}")
    _line(f"Trained for {summary.seconds / 60:.1f} minutes. The model and curve.png: {summary.out}")


def played(episodes: Sequence[Episode], out: Path | None) -> None:
    if not out:
        _transcript(next(e for e in episodes if e.steps and e.status != "failed"))
    count, result = counts(episodes), evaluate(episodes)
    _line(", ".join(f"{n} {name.replace('_', ' ')}" for name, n in count.items() if n))
    _line(f"success {result}, mean return {_number(result.score)}")
    _line(f"Wrote {out}" if out else "Give --out FILE to keep the episodes.")


def credited(episodes: Sequence[Episode], metrics: Metrics, method: str, out: Path | None) -> None:
    if episodes and not out:
        _transcript(max(episodes, key=_contrast))
    steps = sum(step.advantage is not None for episode in episodes for step in episode.steps)
    _line(f"{method} gave advantages to {steps} steps, in a log of {len(episodes)} episodes.")
    if "compared" in metrics:
        _line(f"{metrics['compared']:.0%} of those steps had a comparison with another episode.")
    if metrics.get("unscored"):
        _line(
            f"{metrics['unscored']} episodes failed or have no outcome: their advantages are null."
        )
    if metrics.get("alone"):
        _line(f"{metrics['alone']} episodes are alone in their group.")
    _line(f"Wrote {out}" if out else "Give --out FILE to keep the advantages.")


def methods(listed: Sequence[dict[str, Any]]) -> None:
    for method in listed:
        settings = [f"{k}={canonical(v)}" for k, v in method["settings"].items() if v is not None]
        stdout.print(Text.assemble((method["name"], "bold"), f"  {method['summary']}"))
        stdout.print(f"  {method['fidelity']}; source: {method['source']}")
        stdout.print(f"  {' '.join(settings)}\n")


def _transcript(episode: Episode) -> None:
    """Print an episode, a step a row, with its credit if it has any."""
    has_credit = any(step.advantage is not None for step in episode.steps)
    table = _table("step", "saw", "did", "reward", *["credit"] * has_credit)
    seen = text_of(episode.messages[-1:])
    for number, step in enumerate(episode.steps[:MOST_STEPS], 1):
        colour = "green" if (step.advantage or 0) > 0 else "red" if step.advantage else "dim"
        credit = Text("" if step.advantage is None else f"{step.advantage:+.2f}", colour)
        cells = str(number), _excerpt(seen or step.state), _excerpt(step.text), _number(step.reward)
        table.add_row(*cells, *[credit] * has_credit)
        seen = text_of(step.observation)
    if len(episode.steps) > MOST_STEPS:
        table.add_row("", f"and {len(episode.steps) - MOST_STEPS} more steps")
    table.add_row("end", _excerpt(seen), "", _number(episode.outcome))
    stdout.print(Text.assemble("\nEpisode ", _excerpt(episode.id or episode.task)), table)


def _contrast(episode: Episode) -> tuple[bool, float]:
    """Rank episodes by how well they show credit: short, with good steps and bad."""
    credit = [step.advantage or 0.0 for step in episode.steps] or [0.0]
    return any(credit) and len(credit) <= 8, max(credit) - min(credit) + abs(credit[0]) / 10


def _excerpt(text: str | None) -> Text:
    """Return text on one line, with control characters escaped so a terminal cannot obey them."""
    text = text or ""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:MOST_CHARACTERS])
    return Text(shown + "…" * (len(text) > MOST_CHARACTERS))


def _number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3g}"


def _table(*columns: Column | str) -> Table:
    return Table(*columns, box=None, header_style="dim")


def _line(text: str) -> None:
    stdout.print(text, soft_wrap=True)
