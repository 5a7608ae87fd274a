"""How a run is going: a line for each update, and a picture at the end."""

from statistics import fmean
from typing import Any

from perstep.evaluate.success import Evaluation
from perstep.files import replacing
from perstep.learn.folder import RunFolder, Summary
from perstep.settings import TrainSettings


class Pace:
    """Turns rows of metrics into progress lines, with the time left at the recent rate."""

    def __init__(self, settings: TrainSettings) -> None:
        self._settings = settings
        self._seconds: list[float] = []

    def line(self, row: dict[str, Any], summary: Summary) -> str:
        total = self._settings.updates
        self._seconds.append(row["seconds"])
        left = (total - row["update"]) * fmean(self._seconds[-self._settings.eval_every :])
        parts = [
            f"update {row['update']:>{len(str(total))}}/{total}",
            "success    ?" if row["success"] is None else f"success {row['success']:4.0%}",
            f"tokens saved {row['tokens_saved']:3.0%}",
            f"time left {left // 60:.0f}:{int(left % 60):02}",
        ]
        counted = ("branches", "failed", "overflowed")
        parts += [f"{row[key]} {key}" for key in counted if row.get(key)]
        parts += [f"held-out {summary.after}"] if "held_out" in row else []
        return "  ".join(parts)


def evaluations(folder: RunFolder, summary: Summary) -> dict[int, Evaluation]:
    """Return the held-out results by update."""
    rows = (row for row in folder.rows() if "held_out" in row)
    periodic = {row["update"]: Evaluation(**row["held_out"]) for row in rows}
    return {0: summary.before} | periodic | {summary.updates: summary.after}


def plot(folder: RunFolder, summary: Summary) -> None:
    """Draw success and return against updates."""
    from matplotlib.figure import Figure

    rows, held_out = folder.rows(), evaluations(folder, summary)
    figure = Figure(figsize=(9, 3.4), dpi=130, layout="constrained")
    success, score = figure.subplots(1, 2)
    for axes, key, title in ((success, "success", "Success"), (score, "score", "Mean return")):
        training = [row["update"] for row in rows], [row[key] for row in rows]
        axes.plot(*training, color="0.7", linewidth=1, label="training tasks")
        values = [getattr(result, key) for result in held_out.values()]
        axes.plot(list(held_out), values, "o-", color="C0", label="held-out tasks")
        axes.set(title=title, xlabel="update")
        axes.spines[["top", "right"]].set_visible(False)
    low, high = zip(*(result.interval for result in held_out.values()), strict=True)
    success.fill_between(list(held_out), low, high, alpha=0.2, linewidth=0, label="95% interval")
    success.set_ylim(0, 1.02)
    success.legend(frameon=False)
    with replacing(folder.curve) as draft:
        figure.savefig(draft, format="png")
