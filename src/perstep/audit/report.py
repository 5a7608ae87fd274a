"""What an audit in an environment found, its recommendation, and its figure."""

import statistics
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from perstep.audit.ranking import UPDATE, Ranked
from perstep.files import replacing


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
        return self.methods[0].name

    def advice(self) -> str:
        """Name the method with the least error, and those that the sample cannot tell from it."""
        best, *others = self.methods
        if best.error.value is None:
            return "No method's credit rose with the truth. Audit more tasks before choosing one."
        said = f"Use --method {best.name}: its gradient was closest to the true one."
        close = [method.name for method in others if not method.worse_than_best]
        if close:
            return f"{said} This sample cannot tell it from {', '.join(close)}; more tasks could."
        return f"{said} Every other method was clearly worse." if others else said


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
