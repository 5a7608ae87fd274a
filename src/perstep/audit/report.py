"""What an audit in an environment found, its recommendation, and its figure."""

import statistics
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from perstep.audit.ranking import UPDATE, Ranked
from perstep.core.files import replacing


class Audit(BaseModel):
    """The methods, best first, and what they were measured on."""

    truth: Literal["exact", "rollouts"]
    ceiling: float
    tasks: int
    episodes: int
    unscored: int
    steps: int
    success: float | None
    methods: list[Ranked]
    same_as: dict[str, str]
    without_credit: list[str]

    @computed_field
    def recommended(self) -> str:
        return self._contenders()[0].name

    def advice(self) -> str:
        """Name the method to use, and say how sure that is."""
        best, *close = self._contenders()
        if best.error.value is None:
            return "No method's credit rose with the truth. Audit more tasks before choosing one."
        if not close:
            return f"Use --method {best.name}: its gradient was clearly closest to the truth."
        return (
            f"Use --method {best.name}. This sample cannot tell the gradients of {len(close) + 1} "
            "methods apart; of the cheapest of those, it follows the true advantages best. "
            "More tasks could separate them."
        )

    def _contenders(self) -> list[Ranked]:
        """Among ties the least error is mostly luck, so cost and then correlation order them."""
        tied = [method for method in self.methods if not method.worse_than_best]
        return sorted(tied, key=lambda method: (method.cost, -(method.correlation.value or 0)))


def plot(audit: Audit, path: Path) -> None:
    """Draw each figure of each method with its interval."""
    from matplotlib.figure import Figure

    panels = {
        "correlation": "Correlation with true advantages",
        "bias": "Bias of the gradient",
        "variance": f"Its variance, over {UPDATE} tasks",
        "error": "Its whole error",
    }
    figure = Figure(figsize=(11, 1.1 + 0.26 * len(audit.methods)), dpi=110, layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 4, sharey=True), panels.items(), strict=True):
        for row, method in enumerate(audit.methods):
            measured, colour = getattr(method, key), "C7" if method.worse_than_best else "C0"
            if None not in (measured.value, *measured.interval):
                axes.hlines(row, *measured.interval, colour, alpha=0.4, linewidth=4)
                axes.plot(measured.value, row, "o", color=colour)
        axes.set_title(title, fontsize=10)
        if key != "correlation":  # one wild method must not squash the rest
            values = [getattr(method, key).value or 0 for method in audit.methods]
            axes.set_xlim(0, min(axes.get_xlim()[1], 5 * statistics.median(values) + 1))
        axes.set_yticks(
            range(len(audit.methods)), [m.name for m in audit.methods], parse_math=False
        )
        axes.set_ylim(len(audit.methods) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower())
