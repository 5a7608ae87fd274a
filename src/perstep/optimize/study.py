"""What every method works with: playing and scoring guidance, under one budget.

A method is `def name(study, *, settings) -> None`. It may loop for ever, since the budget ends it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from perstep.core.console import stderr
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.core.settings import Guidance, OptimizeSettings
from perstep.core.steps import signal
from perstep.evaluate.intervals import Floats
from perstep.optimize.notebook import Notebook, digest
from perstep.optimize.rewriter import Rewriter
from perstep.optimize.splits import Practice
from perstep.rollout.groups import Rollouts
from perstep.rollout.statistics import require_some
from perstep.rollout.tasks import Task

PATIENCE = 3  # batches in a row that may fail whole


class _SpentError(Exception):
    """The budget has no room for the next batch."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """Guidance with its score on each validation task, and the feedback that led to it."""

    guidance: Guidance
    scores: Floats
    parent: "Candidate | None" = None
    critique: str = ""

    @property
    def score(self) -> float:
        return float(self.scores.mean())

    @property
    def lineage(self) -> "list[Candidate]":
        return [*(self.parent.lineage if self.parent else ()), self]


def helps(changes: Floats) -> bool:
    """Say whether the mean of the tasks' changes in score is above its standard error."""
    error = changes.std(ddof=1) / math.sqrt(len(changes)) if len(changes) > 1 else 0.0
    return bool(changes.mean() > error + 1e-9)


def score_of(episode: Episode, source: str | None) -> float | None:
    """Return the episode's return, or a source's score of it, or else its mean over the steps."""
    if source is None or episode.status == "failed":
        return episode.score
    if (whole := signal(episode, source)) is not None:
        return whole
    scores = [score for step in episode.steps if (score := signal(step, source)) is not None]
    return fmean(scores) if scores else None


@dataclass
class Study:
    """One optimisation. It holds no test task, so no method can choose by one.

    Attributes:
        pool: Every candidate that was validated, in order.
        chosen: Set by a method whose result is not to be the best on validation.
        spent: Episodes played, of the `budget`.
        tried: All guidance that was played, but for the original.
    """

    original: Guidance
    settings: OptimizeSettings
    tasks: Practice
    rollouts: Rollouts
    judge: Callable[[list[Episode]], list[Episode]]
    rewriter: Rewriter
    notebook: Notebook
    pool: list[Candidate] = field(default_factory=list)
    chosen: Guidance | None = None
    spent: int = 0
    tried: list[Guidance] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.settings.seed)
        self._lowest, self._unscored = 0.0, 0
        self._broken = PATIENCE - 1  # so that the very first batch may not fail whole

    @property
    def best(self) -> Candidate:
        """The earliest of the candidates with the highest score: at first, the original."""
        return max(self.pool or [self.validate(self.original)], key=lambda one: one.score)

    def batch(self) -> list[Task]:
        """Return the next training tasks."""
        return next(self.tasks.batches)

    def play(self, guidance: Guidance, tasks: Sequence[Task], draw: int = 0) -> list[Episode]:
        """Play and judge training tasks. Equal tasks with an equal `draw` meet equal luck."""
        self._spend(tasks)
        return self.measure(guidance, tasks, f"train-{tasks[0].seed}-{draw}", judged=True)

    def validate(
        self, guidance: Guidance, parent: Candidate | None = None, critique: str = ""
    ) -> Candidate:
        """Score guidance on the validation tasks, once, and add it to the pool."""
        if known := next((one for one in self.pool if one.guidance == guidance), None):
            return known
        self._spend(self.tasks.validation)
        scores = self.scores(self.measure(guidance, self.tasks.validation, "validation"))
        self.pool.append(candidate := Candidate(guidance, scores, parent, critique))
        name = f"Candidate {len(self.pool) - 1}" if len(self.pool) > 1 else "The original"
        stderr.print(
            f"{name} scores {candidate.score:.3g} on validation, and the best "
            f"{self.best.score:.3g}. {self.spent} of {self.settings.budget} episodes are played."
        )
        return candidate

    def improves(self, guidance: Guidance, tasks: Sequence[Task], played: list[Episode]) -> bool:
        """Say whether guidance scores strictly more on the tasks than the `played` episodes did."""
        return bool(self.scores(self.play(guidance, tasks)).sum() > self.scores(played).sum())

    def scores(self, episodes: Sequence[Episode]) -> Floats:
        """Return each task's mean. No score counts as the lowest yet, so breaking never pays."""
        scores = np.array([score_of(e, self.settings.score) for e in episodes], dtype=float)
        self._lowest = float(np.nanmin([self._lowest, *scores]))
        if not self.pool and np.isnan(scores).all():
            wanted = self.settings.score or "an outcome"
            raise InputError(
                f"no episode has {wanted} to be scored by. Name a judge's scores with --judge J "
                "--set score=J, or choose between prompts yourself with --method apohf"
            )
        self._unscored += int(np.isnan(scores).sum())
        filled = np.nan_to_num(scores, nan=self._lowest)
        return np.asarray(filled.reshape(-1, self.settings.samples).mean(axis=1))

    def measure(
        self, guidance: Guidance, tasks: Sequence[Task], label: str, judged: bool = False
    ) -> list[Episode]:
        """Play outside the budget. The judges are asked only if someone is to read them."""
        key = digest(guidance, tasks, label)
        if guidance not in (self.original, *self.tried):
            self.tried.append(guidance)

        def play() -> list[Episode]:
            settings = self.settings.model_copy(update={"guidance": guidance})
            rollouts = replace(self.rollouts, settings=settings, prefix=f"{key}/")
            episodes = rollouts.collect(tasks, settings.samples, label)
            if judged or settings.score:
                episodes = self.judge(episodes)
            return episodes

        episodes = self.notebook.episodes(f"{label.partition('-')[0]}-{key}", play)
        self._broken = self._broken + 1 if all(e.status == "failed" for e in episodes) else 0
        if self._broken >= PATIENCE or (self._broken and not judged and guidance == self.original):
            require_some(episodes)
        return episodes

    def run(self, method: "Callable[[Study], None]") -> Guidance:
        """Return a method's result. The best of many is partly lucky, so it has to win again."""
        with suppress(_SpentError):
            method(self)
        self.rewriter.report()
        if self._unscored:
            log.warning("%d episodes had no score, and counted as the lowest.", self._unscored)
        if self.chosen or not self.pool or self.best.guidance == self.original:
            return self.chosen or self.original
        before, after = (
            self.scores(self.measure(guidance, self.tasks.confirmation, "confirmation"))
            for guidance in (self.original, self.best.guidance)
        )
        stderr.print(f"Played afresh, the best scores {after.mean():.3g}, to {before.mean():.3g}.")
        return self.best.guidance if helps(after - before) else self.original

    def _spend(self, tasks: Sequence[Task]) -> None:
        if self.spent + (cost := len(tasks) * self.settings.samples) > self.settings.budget:
            raise _SpentError
        self.spent += cost
