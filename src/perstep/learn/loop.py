"""The training loop: update, evaluate, checkpoint. It knows no method."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from perstep.console import stderr
from perstep.engine import loading
from perstep.episode import Episode
from perstep.errors import InputError
from perstep.evaluate.success import Evaluation, evaluate
from perstep.files import remove, replacing, write_lines
from perstep.formats import native
from perstep.learn import checkpoints, report
from perstep.learn.folder import RunFolder, Summary
from perstep.learn.learner import Learner
from perstep.learn.update import update
from perstep.parts import Part, Stage
from perstep.rollout.groups import Rollouts, require_some
from perstep.rollout.plan import Plan
from perstep.rollout.tasks import Tasks
from perstep.settings import TrainSettings


@dataclass(frozen=True)
class Training:
    """Everything that a run needs, wired together."""

    settings: TrainSettings
    folder: RunFolder
    tasks: Tasks
    rollouts: Rollouts
    stages: Sequence[Stage]
    learner: Learner
    rollout_stages: Sequence[Part] = ()
    branches: bool = False

    def run(self) -> Summary:
        """Train from the folder's checkpoint, or from the start if it has none."""
        summary, pace = self._start(), report.Pace(self.settings)
        try:
            while summary.updates < self.settings.updates:
                summary, row = self._advance(summary)
                if "held_out" in row or summary.updates % self.settings.checkpoint_every == 0:
                    checkpoints.save(self.folder.checkpoint, self.learner, summary)
                stderr.print(pace.line(row, summary))
        except KeyboardInterrupt:
            self.folder.rewind(checkpoints.restore(self.folder.checkpoint, self.learner).updates)
            self._export(self._trained)
            raise
        return self._finish(summary)

    @property
    def _trained(self) -> Path:
        return self.folder.adapter if self.settings.lora_rank else self.folder.model

    def _start(self) -> Summary:
        if self.folder.checkpoint.exists():
            summary = checkpoints.restore(self.folder.checkpoint, self.learner)
            stderr.print(f"Resuming after update {summary.updates}.")
        else:
            started = perf_counter()
            before = self._evaluate(0)
            self._export(self.folder.best)
            summary = Summary(
                out=self.folder.path,
                updates=0,
                before=before,
                after=before,
                best=before,
                best_update=0,
                seconds=perf_counter() - started,
                tasks=self.tasks.fingerprint,
            )
            checkpoints.save(self.folder.checkpoint, self.learner, summary)
            stderr.print(f"before training: held-out success {before}")
        self.folder.rewind(summary.updates)
        if summary.updates < self.settings.updates:
            remove(self.folder.summary)  # it marks a finished run
        return summary.model_copy(update={"out": self.folder.path})

    def _advance(self, summary: Summary) -> tuple[Summary, dict[str, Any]]:
        started, number = perf_counter(), summary.updates + 1
        memory = json.loads(summary.memory)
        episodes, row = self._update(number, memory)
        native.write(episodes, self.folder.episodes(number))
        summary = summary.model_copy(update={"updates": number, "memory": _as_json(memory)})
        if number % self.settings.eval_every == 0 or number == self.settings.updates:
            summary = self._measured(summary)
            row["held_out"] = summary.after.model_dump()
        row["seconds"] = perf_counter() - started
        self.folder.append(row)
        return summary.model_copy(update={"seconds": summary.seconds + row["seconds"]}), row

    def _update(self, number: int, memory: dict[str, Any]) -> tuple[list[Episode], dict[str, Any]]:
        tasks = self.tasks.training(number, self.settings.tasks)
        plan = Plan(number, tasks, self.rollouts, self.tasks, self.rollout_stages, memory=memory)
        with self.rollouts.snapshots() if self.branches else nullcontext():
            return update(plan, self.stages, self.learner.engine)

    def _measured(self, summary: Summary) -> Summary:
        """Evaluate the present weights, and keep them if they are the best so far."""
        after = self._evaluate(summary.updates)
        if _rank(after) > _rank(summary.best):
            self._export(self.folder.best)
            summary = summary.model_copy(update={"best": after, "best_update": summary.updates})
        return summary.model_copy(update={"after": after})

    def _evaluate(self, number: int) -> Evaluation:
        """Play the held-out tasks, with the same random draws each time."""
        tasks = self.tasks.held_out(self.settings.eval_episodes)
        episodes = self.rollouts.collect(tasks, 1, "held-out")
        self.learner.engine.sampler.reset()  # the next update must not depend on what ran before it
        require_some(episodes)
        native.write(episodes, self.folder.held_out(number))
        return evaluate(episodes)

    def _export(self, path: Path) -> None:
        engine = self.learner.engine
        with replacing(path) as draft:
            loading.save(engine.network.model, engine.tokenizer, draft)

    def _finish(self, summary: Summary) -> Summary:
        if summary.updates and "held_out" not in self.folder.rows()[-1]:  # resumed only to end it
            summary = self._measured(summary)
        self._export(self._trained)
        if self.settings.merge and self.settings.lora_rank:
            with replacing(self.folder.model) as draft:
                loading.merge(self.folder.adapter, draft)
        report.plot(self.folder, summary)
        write_lines(self.folder.summary, [summary.model_dump_json(indent=2, exclude={"memory"})])
        return summary


def _as_json(memory: dict[str, Any]) -> str:
    """Memory is text between updates, so a resumed run reads what an unbroken one does."""
    try:
        return json.dumps(memory)
    except (TypeError, ValueError) as error:
        raise InputError(f"a plan's memory must be plain data, to be saved: {error}") from error


def _rank(result: Evaluation) -> tuple[float, float]:
    return result.success or 0.0, -math.inf if result.score is None else result.score
