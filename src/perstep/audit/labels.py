"""Scoring judges and estimators against step labels, beside baselines that need no insight."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias, TypeVar

import numpy as np
from pydantic import BaseModel

from perstep.core.arrays import Floats
from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import InputError
from perstep.core.registry import JUDGES
from perstep.core.steps import first_score, verdict_on
from perstep.credit.batch import Pool
from perstep.evaluate.bootstrap import interval
from perstep.evaluate.labels import (
    CLEAN,
    FirstErrors,
    Weighted,
    auc,
    best_threshold,
    first_below,
    first_errors,
    hits,
    kappa,
)
from perstep.evaluate.success import task_of

FOLDS = 5
DRAWS = 1000
ADVANTAGE = "advantage"

_TELLTALE = re.compile("label|rating|annotat|mistake|error|correct|wrong", re.IGNORECASE)

Kind: TypeAlias = Literal["judge", "method", "source", "baseline"]
Threshold: TypeAlias = float | Literal["auto", "tuned"]
_Interval: TypeAlias = tuple[float, float] | None
_Labelled = TypeVar("_Labelled", Episode, Step)


class Agreement(BaseModel):
    """One scorer's results. A figure is None where the labels lack a class that it needs."""

    name: str
    kind: Kind
    first_error_accuracy: float | None
    first_error_accuracy_interval: _Interval
    clean_accuracy: float | None
    clean_accuracy_interval: _Interval
    f1: float | None
    f1_interval: _Interval
    auc: float | None
    auc_interval: _Interval
    kappa: float | None
    kappa_interval: _Interval
    threshold: float | Literal["tuned"] | None
    missing_steps: int
    nonzero_steps: int


def without_labels(episodes: Sequence[Episode], sources: Sequence[str]) -> list[Episode]:
    """Return copies with no label, nor what may give one away: advantages, and `meta` so named.

    Labels that a built-in judge made, as by rollouts, are its verdicts, and stay.
    """

    def tells(entry: Feedback) -> bool:
        is_given = entry.kind == "label" and entry.source not in JUDGES
        return is_given or entry.source in sources or "rated" in entry.meta

    def stripped(item: _Labelled, **changes: object) -> _Labelled:
        kept = [entry for entry in item.feedback if not tells(entry)]
        meta = {key: value for key, value in item.meta.items() if not _TELLTALE.search(key)}
        return item.model_copy(update={"feedback": kept, "meta": meta, **changes})

    return [stripped(e, steps=[stripped(s, advantage=None) for s in e.steps]) for e in episodes]


class Labels:
    """The labels of a log, against which any scores of the same episodes can be measured."""

    def __init__(self, episodes: Sequence[Episode], sources: Sequence[str]) -> None:
        """Where several `sources` label a step, the earliest named holds."""
        rows = [np.array([_label(step, sources) for step in e.own_steps]) for e in episodes]
        self._places = [i for i, row in enumerate(rows) if not np.isnan(row).all()]
        if not self._places:
            raise InputError(
                f"no step has a label: none has scored feedback from {' or '.join(sources)}. "
                "Rate steps in `perstep view`, or name the labels' source with --set labels=NAME."
            )
        self._episodes = [episodes[i] for i in self._places]
        rows = [rows[i] for i in self._places]
        tasks = [task_of(episodes[i], i) for i in self._places]
        numbers = {task: number for number, task in enumerate(dict.fromkeys(tasks))}
        task_index = np.array([numbers[task] for task in tasks])
        firsts = {i: at for i, row in enumerate(rows) if (at := _first_error(row)) is not None}
        self._decided, self._first = list(firsts), list(firsts.values())
        self._clean = np.array(self._first) == CLEAN
        self._episode_task = task_index[self._decided]
        labels = np.concatenate(rows)
        self._signed = np.abs(labels) > 0
        self._good = labels[self._signed] > 0
        self._step_task = np.repeat(task_index, [len(row) for row in rows])[self._signed]
        self.counts = {
            "episodes": len(rows),
            "tasks": len(numbers),
            "with_error": int((~self._clean).sum()),
            "clean": int(self._clean.sum()),
            "partly_labelled": len(rows) - len(firsts),
            "unlabelled": len(episodes) - len(rows),
            "good_steps": int(self._good.sum()),
            "bad_steps": int((~self._good).sum()),
            "neutral_steps": int((labels == 0).sum()),
        }

    def measure(
        self, name: str, kind: Kind, scored: Sequence[Episode], source: str, threshold: Threshold
    ) -> Agreement:
        """Measure the feedback from `source`, or the advantages, on a copy of the log."""
        rows = [np.array([_score(s, source) for s in scored[i].own_steps]) for i in self._places]
        if threshold == "auto":
            scores = np.concatenate(rows)
            one_sided = (scores < 0).any() != (scores >= 0).any() and (np.abs(scores) > 0).any()
            threshold = "tuned" if one_sided else 0.0
        return self._thresholded(name, kind, rows, threshold)

    def baselines(self) -> list[Agreement]:
        """Measure random, first, last, position (later is worse) and length (longer is worse)."""
        places = [np.arange(len(e.own_steps), dtype=np.float64) for e in self._episodes]
        sizes = [np.array([float(len(s.text)) for s in e.own_steps]) for e in self._episodes]
        share = self._clean.sum() / max(len(self._clean), 1)
        chance = np.where(self._clean, share, [(1 - share) / len(places[i]) for i in self._decided])
        return [
            self._agreement("random", "baseline", [0 * row for row in places], chance, None),
            self._thresholded("first", "baseline", [-1.0 * (row == 0) for row in places], 0.0),
            self._thresholded("last", "baseline", [-1.0 * (r == r[-1]) for r in places], 0.0),
            self._thresholded("position", "baseline", [-row for row in places], "tuned"),
            self._thresholded("length", "baseline", [-row for row in sizes], "tuned"),
        ]

    def _thresholded(
        self, name: str, kind: Kind, rows: list[Floats], threshold: float | Literal["tuned"]
    ) -> Agreement:
        decided = [rows[i] for i in self._decided]
        cuts = self._tuned(decided) if threshold == "tuned" else [threshold] * len(decided)
        right = hits(self._first, list(map(first_below, decided, cuts)))
        return self._agreement(name, kind, rows, right, threshold)

    def _tuned(self, rows: Sequence[Floats]) -> list[float]:
        """Give each episode the threshold that does best on the tasks of the other folds."""
        shuffled = np.random.default_rng(0).permutation(self.counts["tasks"])
        folds = shuffled[self._episode_task] % FOLDS
        others = (np.flatnonzero(folds != fold).tolist() for fold in range(FOLDS))
        best = [best_threshold([rows[i] for i in o], [self._first[i] for i in o]) for o in others]
        return [best[fold] for fold in folds]

    def _agreement(
        self,
        name: str,
        kind: Kind,
        rows: list[Floats],
        right: Floats,
        threshold: float | Literal["tuned"] | None,
    ) -> Agreement:
        def found(weights: Floats) -> FirstErrors:
            return first_errors(right, self._clean, weights)

        scores, tasks = np.concatenate(rows), self._episode_task
        return Agreement.model_validate(
            {"name": name, "kind": kind, "threshold": threshold}
            | self._estimate("first_error_accuracy", lambda w: found(w).error_accuracy, tasks)
            | self._estimate("clean_accuracy", lambda w: found(w).clean_accuracy, tasks)
            | self._estimate("f1", lambda w: found(w).f1, tasks)
            | self._estimate("auc", auc(scores[self._signed], self._good), self._step_task)
            | self._kappa(scores[self._signed], threshold if kind != "baseline" else None)
            | {"missing_steps": int(np.isnan(scores).sum())}
            | {"nonzero_steps": int((np.abs(scores) > 0).sum())}
        )

    def _kappa(
        self, scores: Floats, threshold: float | Literal["tuned"] | None
    ) -> dict[str, object]:
        """Call a step good from the threshold up. One that was tuned is for first errors alone."""
        if threshold is None or threshold == "tuned":
            return {"kappa": None, "kappa_interval": None}
        known = ~np.isnan(scores)
        statistic = partial(kappa, scores[known] >= threshold, self._good[known])
        return self._estimate("kappa", statistic, self._step_task[known])

    def _estimate(self, key: str, statistic: Weighted, task_index: Pool) -> dict[str, object]:
        value, ends = estimate(statistic, task_index, self.counts["tasks"])
        return {key: value, f"{key}_interval": ends}


def estimate(statistic: Weighted, task_index: Pool, tasks: int) -> tuple[float | None, _Interval]:
    """Return a statistic and its interval, in which an item counts as often as its task."""

    def resampled(drawn: Pool) -> float:
        return statistic(np.bincount(drawn, minlength=tasks).astype(np.float64)[task_index])

    if math.isnan(value := resampled(np.arange(tasks))):
        return None, None
    return value, interval(resampled, tasks, draws=DRAWS) if tasks > 1 else None


def _first_error(labels: Floats) -> int | None:
    """An episode is known to be clean only if every step has a label."""
    if (labels < 0).any():
        return int((labels < 0).argmax())
    return None if np.isnan(labels).any() else CLEAN


def _label(step: Step, sources: Sequence[str]) -> float:
    score = first_score(step, ((name, verdict_on(step, name, silence=None)) for name in sources))
    return math.nan if score is None else score


def _score(step: Step, source: str) -> float:
    """A rating that a judge only passed on is not its own verdict."""
    score = step.advantage if source == ADVANTAGE else verdict_on(step, source)
    is_copy = any(entry.source == source and "rated" in entry.meta for entry in step.feedback)
    return math.nan if score is None or is_copy else score
