"""How a run is going: a line for each update, and a picture at the end."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from statistics import fmean
from typing import Any, TypeAlias

from pydantic import TypeAdapter

from perstep.core.files import replacing
from perstep.core.settings import TrainSettings
from perstep.evaluate.success import Evaluation
from perstep.trainer.run_folder import Fit, Result, RunFolder, Summary, in_words

_Panel: TypeAlias = tuple[str, str | None, Callable[[Any], float | None]]
"""A title, the training metric to draw, and what reads the same from a held-out result."""

_RETURN: _Panel = ("Mean return", "score", attrgetter("score"))


class Pace:
    """Turns rows of metrics into progress lines, with the time left at the recent rate."""

    def __init__(self, settings: TrainSettings, judges: Sequence[str]) -> None:
        self._settings, self._judges = settings, judges
        self._seconds: list[float] = []

    def line(self, row: dict[str, Any], summary: Summary) -> str:
        total = self._settings.updates
        self._seconds.append(row["seconds"])
        left = (total - row["update"]) * fmean(self._seconds[-self._settings.eval_every :])
        parts = [f"update {row['update']:>{len(str(total))}}/{total}"]
        if "success" in row:
            parts += [*_results(row, summary.after), f"tokens saved {row['tokens_saved']:3.0%}"]
        models = [key.removesuffix("_grad_norm") for key in row if key.endswith("_grad_norm")]
        parts += [f"loss {row['loss']:6.3f}"] if "loss" in row and "success" not in row else []
        parts += [f"{name} loss {row[f'{name}_loss']:6.3f}" for name in models]
        parts += [f"{n} {row[f'{n}_mean']:5.2f}" for n in self._judges if f"{n}_mean" in row]
        parts += [f"time left {left // 60:.0f}:{int(left % 60):02}"]
        counted = ("branches", "failed", "overflowed")
        parts += [f"{row[key]} {key}" for key in counted if row.get(key)]
        if row.get("flat_groups"):
            parts.append(f"flat groups {row['flat_groups']}/{row['groups']}")
        if row.get("cut_actions"):
            parts.append(f"cut {row['cut_actions']}/{row['steps']}")
        if "held_out" in row:
            lead = "held-out return" if summary.after.by_return else "held-out"
            parts.append(f"{lead} {summary.after}")
        return "  ".join(parts)


def _results(row: dict[str, Any], held_out: Evaluation) -> list[str]:
    """Return an update's success and its return, or the return alone where that leads."""
    success, score = row["success"], row.get("score")
    if score is not None and (success is None or held_out.by_return):
        return [f"return {score:6.3f}"]
    rate = "success    ?" if success is None else f"success {success:4.0%}"
    return [rate, f"return {score:6.3f}"] if _is_graded(row) else [rate]


def _is_graded(row: dict[str, Any]) -> bool:
    """Say whether the return tells more than success does."""
    return row.get("score") is not None and abs(row["score"] - (row["success"] or 0)) > 1e-9


def evaluations(folder: RunFolder, summary: Summary) -> dict[int, Evaluation]:
    """Return the held-out results by update."""
    rows = (row for row in folder.rows() if "held_out" in row)
    read: Callable[[Any], Evaluation] = TypeAdapter(Result).validate_python
    periodic = {row["update"]: read(row["held_out"]) for row in rows}
    return {0: summary.before} | periodic | {summary.updates: summary.after}


def plot(folder: RunFolder, summary: Summary) -> None:
    """Draw, against updates, any success and the return, or on a log a figure and the loss."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows, held_out = folder.rows(), evaluations(folder, summary)
    figure = Figure(figsize=(9, 3.4), dpi=130, layout="constrained")
    by_return = any(result.by_return for result in held_out.values())
    wanted = [_RETURN] if by_return else _panels(summary.before, rows)
    panels = figure.subplots(1, len(wanted), squeeze=False)[0]
    for axes, (title, key, read) in zip(panels, wanted, strict=True):
        if key:
            training = [row["update"] for row in rows], [row.get(key) for row in rows]
            axes.plot(*training, color="0.7", linewidth=1, label="training tasks")
        values = list(map(read, held_out.values()))
        axes.plot(list(held_out), values, "o-", color="C0", label="held-out tasks")
        axes.set(title=title, xlabel="update")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    bands = {update: r.interval for update, r in held_out.items() if r.by_return == by_return}
    low, high = zip(*bands.values(), strict=True)
    panels[0].fill_between(list(bands), low, high, alpha=0.2, linewidth=0, label="95% interval")
    if not by_return:
        panels[0].set_ylim(0, 1.02)
    for axes in panels:
        axes.legend(frameon=False)
    with replacing(folder.curve) as draft:
        figure.savefig(draft, format="png")


def _panels(first: Evaluation, rows: list[dict[str, Any]]) -> list[_Panel]:
    if not isinstance(first, Fit):
        return [("Success", "success", attrgetter("success")), _RETURN]
    name = next(iter(first.figures), "no_figure")
    losses = sorted({key for row in rows for key in row if key.endswith("loss")}, key=len)
    key = next(iter(losses), None)
    return [
        (in_words(name), None, lambda fit: fit.headline),
        ("Loss", key, attrgetter("loss")),
    ]
