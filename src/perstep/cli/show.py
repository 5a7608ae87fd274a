"""The results of training, playing and credit, for a person to read."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.bar import Bar
from rich.table import Column, Table
from rich.text import Text

from perstep.api.estimate import Estimate
from perstep.cli.text import columns, counted, excerpt, figure, say, stdout
from perstep.core.episode import Episode, text_of
from perstep.core.protocols import Metrics
from perstep.evaluate.facts import gather
from perstep.evaluate.report import spent_by
from perstep.evaluate.success import Evaluation, evaluate, results
from perstep.formats import native
from perstep.models.usage import money
from perstep.rollout.statistics import counts
from perstep.trainer.report import evaluations
from perstep.trainer.run_folder import RunFolder, Summary

MOST_STEPS = 20


def training(summary: Summary) -> None:
    folder = RunFolder(summary.out)
    held_out = evaluations(folder, summary)
    by_return = any(result.by_return for result in held_out.values())
    stdout.print("\nLearning curve", _returns(held_out) if by_return else _successes(held_out))
    for update in range(summary.updates, 0, -1):
        episodes = list(native.read(folder.episodes(update)))
        if any(step.advantage for episode in episodes for step in episode.steps):
            _transcript(max(episodes, key=_contrast))
            break
    lead = "Mean return" if by_return else "Success"
    measured = summary.before, summary.after, summary.best
    before, after, best = (result.as_return() if by_return else result for result in measured)
    say(f"\n{lead} on {counted(summary.after.episodes, 'held-out episode')}, with 95% intervals:")
    say(f"  before  {before}\n  after   {after}")
    if summary.collapsed:
        say(f"  best    {best}, after update {summary.best_update}: this is the run's model")
    for name, mean in summary.after.rewards.items():
        say(f"  {name}: {figure(summary.before.rewards.get(name))} to {figure(mean)}")
    say(f"Trained for {summary.seconds / 60:.1f} minutes. The model and curve.png: {summary.out}")


def played(log: Sequence[Episode], out: Path | None) -> None:
    episodes = list(results(log))
    if not out:
        _transcript(next(e for e in episodes if e.steps and e.status != "failed"))
    count, result = counts(episodes), evaluate(episodes)
    say(", ".join(f"{n} {name.replace('_', ' ')}" for name, n in count.items() if n))
    if result.by_return:
        say(f"mean return {result}")
    else:
        say(f"success {result}, mean return {figure(result.score)}")
    for name, mean in result.rewards.items():
        say(f"  {name}: {figure(mean)}")
    if spent := spent_by(gather(episodes)):
        say(f"search: {spent}; {len(log) - len(episodes):,} other nodes")
    say(f"Wrote {out}" if out else "Give --out FILE to keep the episodes.")
    if out and count["failed"]:
        say("To play the failed episodes again, add --resume.")


def estimated(estimate: Estimate) -> None:
    besides = f", besides {estimate.finished:,} that are done" * bool(estimate.finished)
    say(f"Would play {estimate.episodes:,} episodes with {estimate.model}{besides}.")
    prices = estimate.prices
    figures = ["tokens in", "tokens out", *["cost"] * bool(prices)]
    table = columns("if each episode is", *(Column(name, justify="right") for name in figures))
    longest = f"{estimate.max_steps} steps of max_tokens"
    for case, usage in (("one short step", estimate.shortest), (longest, estimate.longest)):
        cost = [money(prices.of(usage))] if prices else []
        table.add_row(case, *(f"{tokens:,}" for tokens in usage), *cost)
    stdout.print(table)
    say("These are rough, and leave out the environment's later replies and any model of its own.")
    say("Only --max-cost is a bound." if prices else "For a cost, give a server's prices.")


def credited(episodes: Sequence[Episode], metrics: Metrics, method: str, out: Path | None) -> None:
    if episodes and not out:
        _transcript(max(episodes, key=_contrast))
    steps = sum(step.advantage is not None for episode in episodes for step in episode.steps)
    say(f"{method} gave advantages to {steps} steps, in a log of {len(episodes)} episodes.")
    if "compared" in metrics:
        say(f"{metrics['compared']:.0%} of those steps had a comparison with another episode.")
    if metrics.get("unscored"):
        say(
            f"{metrics['unscored']} episodes failed, or lack an outcome or a signal: no advantages."
        )
    if metrics.get("alone"):
        say(f"{metrics['alone']} episodes are alone in their group.")
    say(f"Wrote {out}" if out else "Give --out FILE to keep the advantages.")


def _successes(held_out: Mapping[int, Evaluation]) -> Table:
    curve = columns(Column("update", justify="right"), "held-out success", "", "return")
    for update, result in held_out.items():
        bar = Bar(1, 0, result.success or 0, width=30, color="blue")
        curve.add_row(str(update), str(result), bar, figure(result.score))
    return curve


def _returns(held_out: Mapping[int, Evaluation]) -> Table:
    """Bars start at 0, or at the lowest return if that is negative."""
    curve = columns(Column("update", justify="right"), "held-out return", "")
    scores = [0.0, *(result.score or 0.0 for result in held_out.values())]
    low, span = min(scores), max(scores) - min(scores)
    for update, result in held_out.items():
        length = 0 if result.score is None else result.score - low
        bar = Bar(span or 1, 0, length, width=30, color="blue")
        curve.add_row(str(update), result.as_return(), bar)
    return curve


def _transcript(episode: Episode) -> None:
    """Print an episode, a step a row, with its credit if it has any."""
    has_credit = any(step.advantage is not None for step in episode.steps)
    table = columns("step", "saw", "did", "reward", *["credit"] * has_credit)
    seen = text_of(episode.messages[-1:])
    for number, step in enumerate(episode.steps[:MOST_STEPS], 1):
        colour = "green" if (step.advantage or 0) > 0 else "red" if step.advantage else "dim"
        credit = Text("" if step.advantage is None else f"{step.advantage:+.2f}", colour)
        cells = str(number), excerpt(seen or step.state), excerpt(step.text), figure(step.reward)
        table.add_row(*cells, *[credit] * has_credit)
        seen = text_of(step.observation)
    if len(episode.steps) > MOST_STEPS:
        table.add_row("", f"and {len(episode.steps) - MOST_STEPS} more steps")
    table.add_row("end", excerpt(seen), "", figure(episode.outcome))
    stdout.print(Text.assemble("\nEpisode ", excerpt(episode.id or episode.task)), table)


def _contrast(episode: Episode) -> tuple[bool, float]:
    """Rank episodes by how well they show credit: short, with good steps and bad."""
    credit = [step.advantage or 0.0 for step in episode.steps] or [0.0]
    return any(credit) and len(credit) <= 8, max(credit) - min(credit) + abs(credit[0]) / 10
