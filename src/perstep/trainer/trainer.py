"""The training loop: update, evaluate, checkpoint. It knows no method."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeAlias

from perstep.core.console import stderr
from perstep.core.data import POLICY
from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.files import remove, replacing, write_lines
from perstep.core.settings import GUIDANCE, TrainSettings
from perstep.evaluate.success import Evaluation
from perstep.formats import native
from perstep.rollout.guidance import LEARNED
from perstep.trainer import checkpoints, report, reward_hacking
from perstep.trainer.collapse import has_collapsed
from perstep.trainer.learner import Learner
from perstep.trainer.run_folder import Fit, RunFolder, Summary
from perstep.trainer.sources import Source

Measure: TypeAlias = Callable[[], tuple[list[Episode], Evaluation]]


@dataclass(frozen=True)
class Trainer:
    """Everything that a run needs, wired together."""

    settings: TrainSettings
    folder: RunFolder
    learners: Mapping[str, Learner]  # the first is the one that is evaluated
    source: Source
    evaluate: Measure
    fingerprint: str | None = None  # of the tasks
    watched: Sequence[str] = ()  # the judges that a policy could exploit
    memory: dict[str, Any] = field(default_factory=dict)  # as stages hold it during an update
    track: Callable[[Mapping[str, Any]], None] = lambda row: None
    weights: dict[str, str] = field(default_factory=dict)  # fingerprints of the models it rests on
    flaw: str | None = None  # why the data can teach nothing, whatever weights move

    def run(self) -> Summary:
        """Train from the folder's checkpoint, or from the start if it has none."""
        summary, pace = self._start(), report.Pace(self.settings, self.watched)
        rows = self.folder.rows()
        try:
            while summary.updates < self.settings.updates:
                summary, row = self._advance(summary)
                if "held_out" in row or summary.updates % self.settings.checkpoint_every == 0:
                    self._save(summary)
                self.track(row)
                stderr.print(pace.line(row, summary))
                rows = [*rows[-reward_hacking.WINDOW :], row]
                reward_hacking.watch(rows, self.watched)
        except KeyboardInterrupt:
            saved = checkpoints.restore(self.folder.checkpoint, self.learners)
            self.folder.rewind(saved.updates)
            self._export(saved)
            raise
        return self._finish(summary)

    def _start(self) -> Summary:
        if self.folder.checkpoint.exists():
            summary = checkpoints.restore(self.folder.checkpoint, self.learners)
            self.memory.update(json.loads(summary.memory))
            stderr.print(f"Resuming after update {summary.updates}.")
        else:
            started = perf_counter()
            before = self._evaluate(0)
            self._export_best()
            summary = Summary(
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
            self._save(summary)
            self.track({"update": 0, "held_out": before.model_dump()})
            what = "" if isinstance(before, Fit) else f"{before.measure} "
            stderr.print(f"before training: held-out {what}{before}")
        self.folder.rewind(summary.updates)
        if summary.updates < self.settings.updates:
            remove(self.folder.summary)  # it marks a finished run
        weights = summary.weights | self.weights
        return summary.model_copy(update={"out": self.folder.path, "weights": weights})

    def _save(self, summary: Summary) -> None:
        checkpoints.save(self.folder.checkpoint, self.learners, summary)
        self.folder.keep_checkpoint(summary.updates, self.settings.keep_checkpoints)

    def _advance(self, summary: Summary) -> tuple[Summary, dict[str, Any]]:
        started, number = perf_counter(), summary.updates + 1
        (memory := self.memory).clear()
        memory |= json.loads(summary.memory)
        for learner in self.learners.values():
            learner.schedule(number)
        episodes, row = self.source.update(number, memory)
        native.write(episodes, self.folder.episodes(number))
        summary = summary.model_copy(update={"updates": number, "memory": _as_json(memory)})
        if number % self.settings.eval_every == 0 or number == self.settings.updates:
            summary = self._measured(summary)
            row["held_out"] = summary.after.model_dump()
        row["seconds"] = perf_counter() - started
        self.folder.append(row)
        return summary.model_copy(update={"seconds": summary.seconds + row["seconds"]}), row

    def _measured(self, summary: Summary) -> Summary:
        """Evaluate the present weights, and keep them if they are the best so far."""
        after = self._evaluate(summary.updates)
        if _is_better(after, summary.best):
            self._export_best()
            summary = summary.model_copy(update={"best": after, "best_update": summary.updates})
        summary = summary.model_copy(update={"after": after})
        if collapsed := self._has_collapsed(summary):
            stderr.print(
                f"Held-out results have collapsed: {after} now, and {summary.best} after update "
                f"{summary.best_update}. A lower learning_rate or more tasks an update may help."
            )
        return summary.model_copy(update={"collapsed": collapsed})

    def _has_collapsed(self, summary: Summary) -> bool:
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

    def _export(self, summary: Summary) -> None:
        """After a collapse, hand over the best model. The latest stays in the checkpoint."""
        policy = self.folder.adapter if self.settings.lora_rank else self.folder.model
        for place, (name, learner) in enumerate(self.learners.items()):
            with replacing(policy if name == POLICY else self.folder.trained(name)) as draft:
                if summary.collapsed and place == 0:
                    shutil.copytree(self.folder.best, draft, dirs_exist_ok=True)
                else:
                    learner.engine.save(draft)

    def _finish(self, summary: Summary) -> Summary:
        if summary.updates and "held_out" not in self.folder.rows()[-1]:  # resumed only to end it
            summary = self._measured(summary)
        summary = summary.model_copy(update={"failure": self._failure(summary)})
        self._export(summary)
        if summary.collapsed:
            stderr.print(f"The run's model is its best one, from update {summary.best_update}.")
        if self.settings.merge and self.settings.lora_rank:
            with replacing(self.folder.model) as draft:
                self.learners[POLICY].engine.merge(self.folder.adapter, draft)
        if LEARNED in self.memory:
            write_lines(self.folder.path / GUIDANCE, [json.dumps(self.memory[LEARNED], indent=1)])
        report.plot(self.folder, summary)
        write_lines(self.folder.summary, [summary.model_dump_json(indent=2, exclude={"memory"})])
        return summary

    def _failure(self, summary: Summary) -> str | None:
        if not summary.updates:
            return None
        if any(learner.has_moved for learner in self.learners.values()):
            return self.flaw
        return self.flaw or "no weight moved in the whole run: no batch had anything to learn from"


def _as_json(memory: dict[str, Any]) -> str:
    """Memory is text between updates, so a resumed run reads what an unbroken one does."""
    try:
        return json.dumps(memory)
    except (TypeError, ValueError) as error:
        raise InputError(f"a plan's memory must be plain data, to be saved: {error}") from error


def _is_better(new: Evaluation, best: Evaluation) -> bool:
    if isinstance(new, Fit) and isinstance(best, Fit):
        return _rank(new) > _rank(best)
    return new.beats(best)


def _rank(fit: Fit) -> tuple[float, float]:
    return fit.headline or 0.0, -(fit.loss or 0.0)
