"""The results of `perstep eval`, for a person to read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, islice

from rich.table import Table
from rich.text import Text

from perstep.cli.text import Line, counted, excerpt, figure, print_sections, stdout
from perstep.evaluate.change import Shift
from perstep.evaluate.compare import Change, Comparison
from perstep.evaluate.gate import Check
from perstep.evaluate.intervals import Interval
from perstep.evaluate.report import EvalSettings, Report, Spread

MOST_ROWS = 6
MOST_SLICES = 20
FEW_TASKS = 20


def summary(report: Report, settings: EvalSettings, checks: Sequence[Check]) -> None:
    """Print one log's figures, leaving out whatever the log cannot tell."""
    sections = _success(report), _rewards(report), _trials(report), _by_turn(report), _cost(report)
    print_sections(
        *sections,
        _searches(report),
        _errors(report),
        _signals(report, settings),
        _signal_by_turn(report, settings),
        _slices(report, settings),
        _arena(report, settings),
        _notes(_caveats(report)),
        _checks(checks),
    )


def comparison(
    change: Comparison,
    reports: Mapping[str, Report],
    names: Mapping[str, str],
    checks: Sequence[Check],
) -> None:
    """Print the paired difference, the two logs side by side, and the tasks that changed."""
    logs = [(side.title(), excerpt(name)) for side, name in names.items()]
    moved = {"Regressed": change.regressed, "Improved": change.improved}
    tasks = [_tasks(title, changes, change) for title, changes in moved.items()]
    notes = _notes(_unpaired(change, reports))
    shifts = [_shift(measure, shift) for measure, shift in change.shifts.items()]
    print_sections(
        logs, *shifts, _verdict(change), _beside(reports), *tasks, notes, _checks(checks)
    )


def _success(report: Report) -> Iterator[Line]:
    fewest, most = report.trials
    each = f", {f'{fewest} to ' * (fewest < most)}{most} trials each" * (most > 1)
    sizes = counted(report.episodes, "episode"), counted(report.tasks, "task") + each
    yield "Log", f"{' of '.join(sizes)}; {counted(report.steps, 'step')}"
    if report.graded:
        mean = Text(f"mean {report.mean_return:.3f}", "bold")
        if report.mean_return_interval:
            mean = Text.assemble(
                mean, "  95% interval {:.3f} to {:.3f}".format(*report.mean_return_interval)
            )
        yield "Return", mean
    if report.by_return:
        yield "Success", "not defined: the environment gave rewards alone"
        return
    if report.success is None:
        yield "Success", "unknown: no episode has an outcome (--set fields.outcome=PATH names one)"
        return
    sure = f"  95% interval {_range(report.success_interval)}"
    yield "Success", Text.assemble((f"{report.success:.1%} ", "bold"), _bar(report.success), sure)
    if most > 1:
        counts = report.tasks_always, report.tasks_sometimes, report.tasks_never
        yield "Tasks", "{:,} always solved, {:,} sometimes, {:,} never".format(*counts)


def _rewards(report: Report) -> Iterator[Line]:
    if not report.rewards:
        return
    table = _grid("before weights", "mean", "95% interval", "episodes")
    for name, one in report.rewards.items():
        ends = "{:.3f} to {:.3f}".format(*one.interval)
        table.add_row(excerpt(name), f"{one.mean:.3f}", ends, f"{one.episodes:,}")
    yield "Rewards", table


def _trials(report: Report) -> Iterator[Line]:
    if max(report.pass_at_k, default=1) == 1:
        return
    uneven = len(set(report.tasks_with_k.values())) > 1
    table = _grid("k", "pass@k: one of k succeeds", "pass^k: all k succeed", *["tasks"] * uneven)
    for k in _spaced(list(report.pass_at_k)):
        once = _rate(report.pass_at_k[k], report.pass_at_k_interval[k])
        always = _rate(report.pass_hat_k[k], report.pass_hat_k_interval[k])
        table.add_row(str(k), once, always, *[f"{report.tasks_with_k[k]:,}"] * uneven)
    yield "Trials", table


def _by_turn(report: Report) -> Iterator[Line]:
    curve = report.success_by_turn
    if len(curve) < 2 or not report.recall:
        return
    table = _grid()
    for turn in _spaced([turn for turn, share in curve.items() if share > curve.get(turn - 1, 0)]):
        table.add_row(f"turn {turn}", Text.assemble(f"{curve[turn]:6.1%} ", _bar(curve[turn])))
    yield "Solved by", table
    low, high = report.mrr_interval
    yield "", f"mean reciprocal rank {report.mrr:.3f} ({low:.2f} to {high:.2f})"


def _cost(report: Report) -> Iterator[Line]:
    if turns := report.turns:
        text = f"mean {turns.mean:,.1f}, median {turns.median:,g}, most {turns.max:,.0f}"
        if (won := report.turns_of_successes) and (lost := report.turns_of_failures):
            text += f"; {won.mean:,.1f} if solved, {lost.mean:,.1f} if not"
        yield "Turns", text
    sides = {"in": report.input_tokens, "out": report.output_tokens}
    if known := {side: tokens for side, tokens in sides.items() if tokens}:
        text = " and ".join(f"{tokens.mean:,.0f} {side}" for side, tokens in known.items())
        episodes = min(tokens.episodes for tokens in known.values())
        yield (
            "Tokens",
            f"{text} an episode" + f", known for {episodes:,}" * (episodes < report.episodes),
        )
    if cost := report.cost:
        unknown = f"; not known for {report.without_cost:,}" if report.without_cost else ""
        yield "Cost", f"{cost.total:.4g} in all, {cost.mean:.3g} an episode{unknown}"


def _searches(report: Report) -> Iterator[Line]:
    if spent := report.search:
        yield "Search", str(spent)


def _errors(report: Report) -> Iterator[Line]:
    if report.tool_calls or report.tool_errors:
        calls = f" in {counted(report.tool_calls, 'tool call')}" * bool(report.tool_calls)
        yield "Errors", f"{report.tool_errors:,}{calls}"
    for tool, errors in islice(report.errors_by_tool.items(), 3):
        of = f" of {report.calls_by_tool[tool]:,}" if tool in report.calls_by_tool else ""
        yield "", Text.assemble(f"{errors:,}{of} from ", excerpt(tool))
    if not (recovery := report.recovery):
        return
    text = f"{counted(recovery.episodes, 'episode')} had an error"
    if recovery.retries:
        text += f"; {recovery.retries_without_error:,} of {recovery.retries:,} retries worked"
    yield "Recovery", text
    if recovery.success is not None:
        text = f"success {recovery.success:.0%} ({_range(recovery.success_interval, 0)}) with one"
        others = recovery.success_without_errors
        yield "", text if others is None else f"{text}, {others:.0%} without"


def _signals(report: Report, settings: EvalSettings) -> Iterator[Line]:
    truth = settings.truth or "success"
    if fit := report.calibration:
        text = f"InfoECE {fit.info_ece:.1%} ({_range(fit.info_ece_interval)})"
        yield "Confidence", f"{text}, monotonicity {figure(fit.monotonicity)}"
        table = _grid("progress", f"{settings.confidence}", truth, "steps")
        for level in fit.levels:
            rates = _rate(level.confidence), _rate(level.accuracy)
            table.add_row(f"to {level.progress:.0%}", *rates, f"{level.steps:,}")
        yield "", table
    if test := report.turn_test:
        low, high = test.r_interval
        text = f"r = {test.r:.2f} ({low:.2f} to {high:.2f}), p = {test.p:.2g}"
        yield "Turn test", f"{settings.metric} with {truth}: {text}"
        worth = f"{test.steps:,} steps are worth {test.effective_steps:,.0f}"
        yield "", f"{worth}; taken as independent they give p = {test.p_naive:.2g}"


def _signal_by_turn(report: Report, settings: EvalSettings) -> Iterator[Line]:
    if not (found := report.by_turn):
        return
    passed = f"{found.passed:.0%} ({_range(found.passed_interval, 0)})"
    yield (
        "Signal",
        f"{settings.signal}: mean {figure(found.mean)} over {counted(found.turns, 'turn')}",
    )
    yield "", f"{passed} of an episode's turns reach {settings.passing:g}"
    if found.turns > found.episodes:
        turns = {one.turn: one for one in found.each_turn}
        table = _grid("turn", "episodes", "mean", "passed", "mean of the latest")
        for one in (turns[turn] for turn in _spaced(list(turns))):
            cells = figure(one.mean), _rate(one.passed), figure(one.latest)
            table.add_row(str(one.turn), f"{one.episodes:,}", *cells)
        yield "", table
        for what, share, interval in (
            ("a failed turn is followed by a pass", found.recovery, found.recovery_interval),
            ("a passed turn is followed by a failure", found.relapse, found.relapse_interval),
        ):
            if share is not None:
                yield "", f"{what}: {share:.0%} ({_range(interval, 0)})"
        yield "", f"the longest run of passes is {found.streak:.1f} turns on average"
    if found.criteria:
        table = _grid("met", "times graded", "the least often met")
        for name, criterion in islice(found.criteria.items(), MOST_ROWS):
            table.add_row(_rate(criterion.met), f"{criterion.graded:,}", excerpt(name))
        yield "Criteria", table
    if found.forgetting is not None:
        change = f"{abs(found.forgetting):.1%} {'more' if found.forgetting < 0 else 'fewer'}"
        yield "Forgetting", f"{change} are met at the end than at first"


def _slices(report: Report, settings: EvalSettings) -> Iterator[Line]:
    if not report.slices:
        return
    shown = {"success": report.success is not None, "return": report.graded}
    shown |= {"mean signal": report.by_turn is not None}
    table = _grid(f"{settings.by}", "episodes", *(name for name in shown if shown[name]))
    for one in report.slices[:MOST_SLICES]:
        success = "unknown" if one.success is None else _rate(one.success, one.success_interval)
        cells = compress((success, figure(one.mean_return), figure(one.signal)), shown.values())
        table.add_row(excerpt(one.name), f"{one.episodes:,}", *cells)
    yield "Slices", table
    if len(report.slices) > MOST_SLICES:
        yield "", f"--json lists all {len(report.slices):,}"
    if report.without_slice:
        yield "", f"in no slice, for want of a value: {counted(report.without_slice, 'episode')}"


def _arena(report: Report, settings: EvalSettings) -> Iterator[Line]:
    if not (arena := report.arena):
        return
    yield "Compared", f"{counted(arena.pairs, 'pair')}, by {settings.comparisons}"
    if arena.standings:
        table = _grid(f"{settings.by}", "pairs", "won", "rating")
        for one in arena.standings[:MOST_SLICES]:
            rating = "unknown" if one.rating is None else f"{one.rating:.0f}"
            won = _rate(one.wins, one.wins_interval)
            table.add_row(excerpt(one.name), f"{one.pairs:,}", won, rating)
        yield "", table
    if arena.agreement is not None:
        share = f"{arena.agreement:.0%} ({_range(arena.agreement_interval, 0)})"
        yield "", f"agrees with {settings.truth} on {share} of {counted(arena.decided, 'pair')}"


def _caveats(report: Report) -> Iterator[str]:
    yield from _left_out(report)
    if report.outcome and report.outcome.max > 1 and not (report.by_return or report.rewards):
        yield (
            f"Outcomes reach {figure(report.outcome.max)}. Unless the log says which succeeded "
            "(--set fields.success=PATH), 1 or more is a success."
        )
    if report.truncated:
        yield f"Ended by a limit, and kept: {counted(report.truncated, 'episode')}."
    if report.branches:
        branches = counted(report.branches, "episode")
        yield f"Branched from another: {branches}. Copied steps count once; pass@k counts each."
    for name, result in (("calibration", report.calibration), ("the turn test", report.turn_test)):
        if result and result.skipped:
            yield f"Left out of {name} for want of a value: {counted(result.skipped, 'step')}."
    if (report.calibration or report.turn_test) and report.tasks < FEW_TASKS:
        yield f"With under {FEW_TASKS} tasks, the intervals of signals are too narrow."


def _left_out(report: Report, where: str = "") -> Iterator[str]:
    left_out = f"Left out of {'the return' if report.by_return else 'success'}{where}"
    if report.failed:
        yield f"{left_out}: {counted(report.failed, 'episode')} that broke."
    if report.unscored and report.scored:
        yield f"{left_out}: {counted(report.unscored, 'episode')} with no outcome."


def _shift(measure: str, shift: Shift) -> Iterator[Line]:
    if measure == "return":
        means = f"{shift.before:.3f} to {shift.after:.3f}"
        scale, form, unit = 1, ".3f", ""
    else:
        means = f"{shift.before:.1%} to {shift.after:.1%}"
        scale, form, unit = 100, ".1f", " points"
    yield measure.title(), f"{means}, on the {counted(shift.tasks, 'task')} in both"
    ends = " to ".join(f"{scale * end:+{form}}" for end in shift.difference_interval)
    sure = f"{100 * shift.level:g}% interval {ends}, p = {shift.p:.2g}"
    size = f"{scale * shift.difference:+{form}}{unit}"
    yield "Change", Text.assemble((size, "bold"), f", {sure}")
    if shift.detectable is not None:
        yield "Power", f"these tasks detect {scale * shift.detectable:{form}}{unit} 4 times in 5"


def _verdict(change: Comparison) -> Iterator[Line]:
    shifts = change.shifts
    if change.regression:
        causes = [f"{measure} fell" for measure, shift in shifts.items() if shift.fell]
        for what, tasks in (("crashed", change.crashed), ("went missing", change.missing)):
            if tasks:
                causes.append(f"{counted(len(tasks), 'task')} {what}")
        yield "Verdict", Text(f"A regression: {', '.join(causes)}.", "bold red")
        if any(shift.collapsed for shift in shifts.values()):
            yield "", "Too few tasks to tell by the test, but this is a plain collapse."
    elif any(shift.difference_interval[1] < 0 for shift in shifts.values()):
        yield "Verdict", "Worse, but perhaps within the tolerance."
    elif any(shift.difference_interval[0] > 0 for shift in shifts.values()):
        yield "Verdict", Text("An improvement.", "bold green")
    else:
        yield "Verdict", "Too few tasks to tell." if change.too_few_tasks else "No clear change."


def _checks(checks: Sequence[Check]) -> Iterator[Line]:
    for check in checks:
        reason = Text(" ").join(map(excerpt, f"{check.name}: {check.reason}".split(" ")))
        reason.stylize("green" if check.passed else "red")
        yield "Passed" if check.passed else "Failed", reason


def _beside(reports: Mapping[str, Report]) -> Iterator[Line]:
    k = min(max(report.pass_hat_k, default=1) for report in reports.values())

    def cells(report: Report) -> dict[str, str | None]:
        repeated = k > 1 and k in report.pass_at_k
        return {
            "episodes": f"{report.episodes:,}",
            f"pass@{k}": f"{report.pass_at_k[k]:.1%}" if repeated else None,
            f"pass^{k}": f"{report.pass_hat_k[k]:.1%}" if repeated else None,
            "reciprocal rank": None if report.mrr is None else f"{report.mrr:.3f}",
            "mean signal": figure(report.by_turn.mean) if report.by_turn else None,
            "turns passed": f"{report.by_turn.passed:.1%}" if report.by_turn else None,
            "mean turns": _mean(report.turns),
            "mean tokens in": _mean(report.input_tokens),
            "mean tokens out": _mean(report.output_tokens),
            "cost": f"{report.cost.total:.4g}" if report.cost else None,
            "mean search tokens": f"{report.search.tokens:,.0f}" if report.search else None,
            "errors": f"{report.tool_errors:,}"
            if report.tool_errors or report.tool_calls
            else None,
        }

    table = _grid("", *reports)
    old, new = map(cells, reports.values())
    for name in old:
        if old[name] or new[name]:
            table.add_row(name, old[name] or "-", new[name] or "-")
    yield "Whole logs", table


def _tasks(title: str, changes: Sequence[Change], whole: Comparison) -> Iterator[Line]:
    if changes:
        yield (
            title,
            counted(len(changes), "task") + "; --json lists all" * (len(changes) > MOST_ROWS),
        )
    for entry in changes[:MOST_ROWS]:
        name = excerpt(f"{entry.task}  {whole.requests.get(entry.task, '')}".rstrip())
        sides = entry.before, entry.after
        if whole.measure == "return":
            trials = "{:.3f} to {:.3f}  ".format(*(total / count for total, count in sides))
        else:
            trials = "{}/{} to {}/{}  ".format(*entry.before, *entry.after)
        name.truncate(max(20, stdout.width - 16 - len(trials)), overflow="ellipsis")
        yield "", Text.assemble((trials, "red" if entry.change < 0 else "green"), name)


def _unpaired(change: Comparison, reports: Mapping[str, Report]) -> Iterator[str]:
    for side, tasks in (("before", change.only_before), ("after", change.only_after)):
        if tasks:
            some = f"{counted(len(tasks), 'task')}, such as {excerpt(tasks[0]).plain}"
            yield f"Scored only {side}, so not paired: {some}"
        yield from _left_out(reports[side], f" {side}")
    if change.without_task:
        yield f"No task or prompt, so not paired: {counted(change.without_task, 'episode')}."


def _notes(notes: Iterable[str]) -> Iterator[Line]:
    return (("Note", Text(note, "yellow")) for note in notes)


def _grid(*headers: str) -> Table:
    shown = bool(headers)
    return Table(*headers, box=None, header_style="dim", pad_edge=False, show_header=shown)


def _bar(share: float, width: int = 20) -> Text:
    full, empty = "#." if stdout.options.ascii_only else "█░"
    filled = round(share * width)
    return Text.assemble((full * filled, "blue"), (empty * (width - filled), "dim"))


def _rate(share: float, interval: Interval | None = None) -> Text:
    sure = f" {100 * interval[0]:.0f}-{interval[1]:.0%}" if interval else ""
    return Text.assemble(f"{share:6.1%} ", _bar(share, 10), (sure, "dim"))


def _range(interval: Interval, digits: int = 1) -> str:
    return " to ".join(f"{end:.{digits}%}" for end in interval)


def _mean(spread: Spread | None) -> str | None:
    return f"{spread.mean:,.1f}" if spread else None


def _spaced(keys: Sequence[int]) -> list[int]:
    """Return a few of the keys, evenly spaced from the first to the last."""
    return sorted({keys[round(i * (len(keys) - 1) / (MOST_ROWS - 1))] for i in range(MOST_ROWS)})
