"""The figure of `perstep compare`."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from perstep.core.files import replacing
from perstep.evaluate.learning_curves import COSTS, Comparison, MethodResult, over_seeds

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(comparison: Comparison, path: Path) -> None:
    """Draw the methods against each cost, side by side."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(COSTS), sharey=True)
    for axes, cost in zip(panels, COSTS, strict=True):
        draw(comparison, axes, cost)
    panels[0].set_ylabel(comparison.measure)
    panels[0].legend(frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower())


def draw(comparison: Comparison, axes: "Axes", cost: str) -> None:
    """Draw each method's mean over seeds, with its 95% interval, and the target."""
    for place, (name, result) in enumerate(comparison.methods.items()):
        _draw_method(axes, result, cost, f"C{place}", name.replace("$", r"\$"))
    if comparison.target is not None:
        axes.axhline(comparison.target, color="0.5", linewidth=0.8, linestyle=":")
    values = [p.value for r in comparison.methods.values() for c in r.curves.values() for p in c]
    margin = 0.1 * (max(values) - min(values) or 1)
    axes.set(xlabel=cost, ylim=(min(values) - margin, max(values) + margin))
    axes.spines[["top", "right"]].set_visible(False)


def _draw_method(axes: "Axes", result: MethodResult, cost: str, colour: str, label: str) -> None:
    """A run that ended sooner than the others stays at its last result."""
    runs = [([getattr(p, cost) for p in c], [p.value for p in c]) for c in result.curves.values()]
    places = np.unique(np.concatenate([spent for spent, _ in runs]))
    means = list(map(over_seeds, np.array([np.interp(places, *run) for run in runs]).T))
    axes.plot(places, [mean.value for mean in means], color=colour, label=label)
    if ends := [mean.interval for mean in means if mean.interval]:
        low, high = np.array(ends).T
        axes.fill_between(places, low, high, color=colour, alpha=0.12, linewidth=0)
