"""The figure of `perstep eval --plot`."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from perstep.core.errors import InputError
from perstep.core.files import replacing
from perstep.evaluate.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Refuse, before a long log is read, a figure that could not be written."""
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise InputError(f"{path}: name a file that ends in {', '.join(SUFFIXES)}")
    if not find_spec("matplotlib"):
        raise InputError("--plot needs `pip install matplotlib`")


def plot(reports: Mapping[str, Report], path: Path) -> None:
    """Draw success, or the mean return where that is all there is, in one colour for each log."""
    by_return = any(r.by_return or (r.graded and not r.success) for r in reports.values())
    figure = _returns(reports) if by_return else _successes(reports)
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower())


def _returns(reports: Mapping[str, Report]) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    for index, report in enumerate(reports.values()):
        if report.mean_return is not None:
            axes.plot(index, report.mean_return, "o", color=f"C{index}")
        if report.mean_return_interval:
            low, high = report.mean_return_interval
            axes.vlines(index, low, high, f"C{index}", alpha=0.3, linewidth=5)
    axes.set(title="Mean return", xlim=(-0.5, len(reports) - 0.5), xticks=[])
    if len(reports) > 1:
        axes.set_xticks(range(len(reports)), list(reports))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _successes(reports: Mapping[str, Report]) -> "Figure":
    """Draw pass@k, pass^k and success by turn."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    if not any(report.pass_at_k or report.success_by_turn for report in reports.values()):
        raise InputError("there is nothing to plot, since no episode has an outcome")
    figure = Figure(figsize=(10, 3.2), dpi=130, layout="constrained")
    once, always, by_turn = figure.subplots(1, 3, sharey=True)
    for index, (name, report) in enumerate(reports.items()):
        colour = f"C{index}"
        for axes, values, intervals in (
            (once, report.pass_at_k, report.pass_at_k_interval),
            (always, report.pass_hat_k, report.pass_hat_k_interval),
        ):
            axes.plot(list(values), list(values.values()), "o-", color=colour)
            low, high = ([ends[side] for ends in intervals.values()] for side in (0, 1))
            axes.vlines(list(values), low, high, colour, alpha=0.3, linewidth=5)
        curve = {0: 0.0} | report.success_by_turn
        by_turn.step(list(curve), list(curve.values()), color=colour, where="post", label=name)
    once.set(title="pass@k: one of k succeeds", xlabel="k", ylim=(0, 1.02))
    always.set(title="pass^k: all k succeed", xlabel="k")
    by_turn.set(title="Solved by turn", xlabel="turn")
    if len(reports) > 1:
        by_turn.legend(frameon=False)
    for axes in (once, always, by_turn):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    return figure
