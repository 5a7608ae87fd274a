"""All that a run does around its updates: evaluating, checkpointing, resuming and exporting."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeAlias

from perstep.core.console import stderr
from perstep.core.data import POLICY, Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.files import remove, replacing, write_lines
from perstep.core.settings import GUIDANCE, TrainSettings
from perstep.evaluate.success import Evaluation
from perstep.formats import native
from perstep.formats.training_data import to_log
from perstep.rollout.guidance import LEARNED
from perstep.trainer import checkpoints, model_card, report
from perstep.trainer.collapse import has_collapsed
from perstep.trainer.learner import Learner
from perstep.trainer.run_folder import Fit, RunFolder, Summary

Measure: TypeAlias = Callable[[], tuple[list[Episode], Evaluation]]
"""Returns the held-out episodes, and the result on them."""


@dataclass
class Run:
    """A run's folder, and how far the run has got.

    Attributes:
        learners: The models in training. The first is the one that is evaluated.
        memory: What the stages keep from update to update.
        fingerprint: That of the tasks.
        weights: The fingerprints of the models that the run rests on.
    """

    settings: TrainSettings
    folder: RunFolder
    learners: Mapping[str, Learner]
    evaluate: Measure
    memory: dict[str, Any] = field(default_factory=dict)
    fingerprint: str | None = None
    weights: dict[str, str] = field(default_factory=dict)
    track: Callable[[Mapping[str, Any]], None] = lambda row: None
    summary: Summary = field(init=False)

    def start(self) -> None:
        """Restore the checkpoint, or else evaluate the starting model and save that."""
        if self.folder.checkpoint.exists():
            self.summary = checkpoints.restore(self.folder.checkpoint, self.learners)
            self._recall()
            stderr.print(f"Resuming after update {self.summary.updates}.")
        else:
            self._begin()
        self.folder.rewind(self.summary.updates)
        if self.summary.updates < self.settings.updates:
            remove(self.folder.summary)  # it marks a finished run
        self.summary.out, self.summary.tasks = self.folder.path, self.fingerprint
        self.summary.weights |= self.weights

    def record(self, number: int, data: Data) -> None:
        """Write an update's episodes, and any examples and pairs that were made of them."""
        native.write(data.episodes, self.folder.episodes(number))
        if data.examples or data.pairs:
            native.write(to_log(data), self.folder.examples(number))

    def advance(self, row: dict[str, Any], started: float) -> dict[str, Any]:
        """Close an update: evaluate and save if either is due, and return its finished row."""
        number = self.summary.updates = row["update"]
        self.summary.memory = _as_json(self.memory)
        self._recall()
        if number % self.settings.eval_every == 0 or number == self.settings.updates:
            self._measure()
            row["held_out"] = self.summary.after.model_dump()
        row["seconds"] = perf_counter() - started
        self.summary.seconds += row["seconds"]
        self.folder.append(row)
        if "held_out" in row or number % self.settings.checkpoint_every == 0:
            self._save()
        self.track(row)
        return row

    def abandon(self) -> None:
        """Go back to the checkpoint, and export that."""
        self.summary = checkpoints.restore(self.folder.checkpoint, self.learners)
        self.folder.rewind(self.summary.updates)
        self._export()

    def finish(self) -> Summary:
        """Export the models, and write the plot and the summary."""
        summary = self.summary
        if summary.updates and "held_out" not in self.folder.rows()[-1]:  # resumed only to end it
            self._measure()
        summary.failure = self._failure()
        self._export()
        if summary.collapsed:
            stderr.print(f"The run's model is its best one, from update {summary.best_update}.")
        if self.settings.merge and self.settings.lora_rank:
            with replacing(self.folder.model) as draft:
                self.learners[POLICY].engine.merge(self.folder.adapter, draft)
        if LEARNED in self.memory:
            write_lines(self.folder.path / GUIDANCE, [json.dumps(self.memory[LEARNED], indent=1)])
        model_card.write_cards(self.folder, summary)
        report.plot(self.folder, summary)
        write_lines(self.folder.summary, [summary.model_dump_json(indent=2, exclude={"memory"})])
        return summary

    def _begin(self) -> None:
        started = perf_counter()
        before = self._evaluate(0)
        self._export_best()
        self.summary = Summary(
            out=self.folder.path,
            updates=0,
            before=before,
            after=before,
            best=before,
            best_update=0,
            seconds=perf_counter() - started,
            tasks=self.fingerprint,
            weights=self.weights,
        )
        self._save()
        self.track({"update": 0, "held_out": before.model_dump()})
        what = "" if isinstance(before, Fit) else f"{before.measure} "
        stderr.print(f"before training: held-out {what}{before}")

    def _recall(self) -> None:
        """Memory is read from its text after each update, as it is by a run that was resumed."""
        self.memory.clear()
        self.memory.update(json.loads(self.summary.memory))

    def _save(self) -> None:
        checkpoints.save(self.folder.checkpoint, self.learners, self.summary)
        self.folder.keep_checkpoint(self.summary.updates, self.settings.keep_checkpoints)

    def _measure(self) -> None:
        """Evaluate the present weights, and keep them if they are the best so far."""
        summary = self.summary
        summary.after = after = self._evaluate(summary.updates)
        if after.beats(summary.best):
            self._export_best()
            summary.best, summary.best_update = after, summary.updates
        summary.collapsed = self._has_collapsed()
        if summary.collapsed:
            stderr.print(
                f"Held-out results have collapsed: {after} now, and {summary.best} after update "
                f"{summary.best_update}. A lower learning_rate or more tasks an update may help."
            )

    def _has_collapsed(self) -> bool:
        summary = self.summary
        best, after = summary.best, summary.after
        if summary.best_update == summary.updates:
            return False
        if isinstance(after, Fit):
            return after.interval[1] < best.interval[0]
        logs = map(self.folder.held_out, (summary.best_update, summary.updates))
        first, second = (native.read(log) if log.exists() else () for log in logs)
        return has_collapsed(first, second, best.by_return or after.by_return)

    def _evaluate(self, number: int) -> Evaluation:
        episodes, result = self.evaluate()
        native.write(episodes, self.folder.held_out(number))
        return result

    def _export_best(self) -> None:
        with replacing(self.folder.best) as draft:
            next(iter(self.learners.values())).engine.save(draft)

    def _export(self) -> None:
        """After a collapse, hand over the best model. The latest stays in the checkpoint."""
        policy = self.folder.adapter if self.settings.lora_rank else self.folder.model
        for place, (name, learner) in enumerate(self.learners.items()):
            with replacing(policy if name == POLICY else self.folder.trained(name)) as draft:
                if self.summary.collapsed and place == 0:
                    shutil.copytree(self.folder.best, draft, dirs_exist_ok=True)
                else:
                    learner.engine.save(draft)

    def _failure(self) -> str | None:
        if not self.summary.updates or any(own.has_moved for own in self.learners.values()):
            return None
        return "no weight moved in the whole run: no batch had anything to learn from"


def _as_json(memory: dict[str, Any]) -> str:
    try:
        return json.dumps(memory)
    except (TypeError, ValueError) as error:
        raise InputError(f"a stage's memory must be plain data, to be saved: {error}") from error
