"""The training loop. It knows stages, and no method."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from perstep.core.console import stderr
from perstep.core.settings import TrainSettings
from perstep.trainer import report, reward_hacking
from perstep.trainer.context import Context, Stage
from perstep.trainer.run import Run
from perstep.trainer.run_folder import Summary
from perstep.trainer.sources import Source


@dataclass(frozen=True)
class Trainer:
    """Takes batches from a source, passes them through a recipe's stages, and keeps a run.

    Attributes:
        watched: The judges that a policy could exploit.
    """

    settings: TrainSettings
    source: Source
    stages: Sequence[Stage]
    context: Context
    run: Run
    watched: Sequence[str] = ()

    def update(self, number: int) -> dict[str, Any]:
        """Make one update, counted from 1, and return its row of metrics."""
        self.context.metrics.clear()
        for learner in self.context.learners.values():
            learner.schedule(number)
        with self.source.batch(number, self.context) as batch:  # rollouts, a search, or a log
            data = batch.data
            for stage in self.stages:  # judge, transform, credit, learn
                data = stage(data, self.context)
        self.run.record(number, data)
        return batch.report(data, self.context.metrics)

    def train(self) -> Summary:
        """Train from the run's checkpoint, or from the start if it has none."""
        self.run.start()
        pace, rows = report.Pace(self.settings, self.watched), self.run.folder.rows()
        try:
            for number in range(self.run.summary.updates + 1, self.settings.updates + 1):
                started = perf_counter()
                row = self.run.advance(self.update(number), started)
                stderr.print(pace.line(row, self.run.summary))
                rows = [*rows[-reward_hacking.WINDOW :], row]
                reward_hacking.watch(rows, self.watched)
        except KeyboardInterrupt:
            self.run.abandon()
            raise
        return self.run.finish()
