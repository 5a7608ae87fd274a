"""Measuring a model on held-out episodes, by every figure that their labels allow.

A reward model scores a step as it does in use. A language model scores it by its mean log-prob.
One that learns from new text may rightly favour any step of the log, and has its loss alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perstep.core.data import Data
from perstep.core.decision import StepPair
from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError
from perstep.core.grouping import task_name
from perstep.core.ratings import step_labels_of
from perstep.core.steps import LABELS, Names, signal
from perstep.evaluate.bootstrap import interval
from perstep.evaluate.intervals import rate
from perstep.evaluate.labels import auc
from perstep.trainer.learner import Learner
from perstep.trainer.objectives.base import Objective
from perstep.trainer.offline import MIN_TASKS
from perstep.trainer.run_folder import Figure, Fit
from perstep.transforms import labels

_Scored = tuple[str, float | None, bool]  # a task, a score, and whether the thing is good
_Compared = tuple[str, float | None, float | None]  # a task, the better's score and the worse's


@dataclass(frozen=True)
class Validator:
    """Scores the same held-out episodes each time. They are labelled once."""

    labelled: Callable[[], Data]
    learner: Learner
    objectives: Sequence[tuple[float, Objective]]
    score: Callable[[list[Episode]], list[Episode]]  # adds the model's scores, under `source`
    source: str
    sources: Names = LABELS
    pairs_steps: bool = False  # whether it learns from pairs of steps

    @cached_property
    def _data(self) -> Data:
        return self.labelled()

    def __call__(self) -> tuple[list[Episode], Fit]:
        measured = self.learner.measure(self._data, self.objectives)
        episodes, figures = self._data.episodes, {}
        if self.learner.engine.readout or not self._data.has_new_text:
            episodes = self.score(episodes)
            figures = self._figures(episodes)
        if not (measured if self.objectives else figures):
            raise InputError(
                "the held-out tasks have nothing to measure the model by: no labels, comments, "
                "pairs or outcomes of the kind that the method learns from"
            )
        ends = next((figure.interval for figure in figures.values()), (0.0, 1.0))
        played = len(episodes) or len(self._data.examples) + len(self._data.pairs)
        loss = measured.get("loss")
        return episodes, Fit(interval=ends, episodes=played, loss=loss, figures=figures)

    def _figures(self, episodes: list[Episode]) -> dict[str, Figure]:
        found = {
            "step_auc": _auc(self._steps(episodes)),
            "step_pair_accuracy": _accuracy(self._step_pairs() if self.pairs_steps else []),
            "episode_pair_accuracy": _accuracy(_episode_pairs(episodes, self.source)),
            "episode_auc": _auc(_outcomes(episodes, self.source)),
        }
        return {name: figure for name, figure in found.items() if figure}

    def _steps(self, episodes: Sequence[Episode]) -> list[_Scored]:
        return [
            (task_name(episode), signal(episode.steps[place], self.source), label >= 0)
            for episode in episodes
            for place, label in step_labels_of(episode, self.sources).items()
        ]

    def _step_pairs(self) -> list[_Compared]:
        pairs = labels.step_pairs(self._data.episodes, self.sources)
        sides = self.score([side for pair in pairs for side in _sides(pair)])
        scores = [signal(side.steps[0], self.source) for side in sides]
        tasks = [task_name(pair.decision.episode) for pair in pairs]
        return list(zip(tasks, scores[::2], scores[1::2], strict=True))


def _sides(pair: StepPair) -> list[Episode]:
    """Return each side as an episode of one step, which holds its turn so far."""
    decision = pair.decision
    shared = Episode(messages=decision.prompt, tools=decision.tools, steps=[], status="open")
    shared.reference = decision.episode.reference
    steps = (Step(action=side) for side in (pair.chosen, pair.rejected))
    return [shared.model_copy(update={"steps": [step]}) for step in steps]


def _episode_pairs(episodes: Sequence[Episode], source: str) -> list[_Compared]:
    pairs = labels.episode_pairs(episodes)
    return [(task_name(a), signal(a, source), signal(b, source)) for a, b in pairs]


def _outcomes(episodes: Sequence[Episode], source: str) -> list[_Scored]:
    ended = ((e, labels.succeeded(e)) for e in episodes)
    return [(task_name(e), signal(e, source), won) for e, won in ended if won is not None]


def _auc(items: Sequence[_Scored]) -> Figure | None:
    """The interval is from resampling whole tasks."""
    if not (scored := [item for item in items if item[1] is not None]):
        return None
    names, scores, good = map(np.array, zip(*scored, strict=True))
    tasks, task_of = np.unique(names, return_inverse=True)
    statistic = auc(scores, good)
    if math.isnan(value := statistic(np.ones(len(scored)))):
        return None
    ends = interval(
        lambda drawn: statistic(np.bincount(drawn, minlength=len(tasks))[task_of].astype(float)),
        len(tasks),
        draws=500,
    )
    return Figure(
        value=value, interval=ends if len(tasks) >= MIN_TASKS else (0, 1), count=len(scored)
    )


def _accuracy(pairs: Sequence[_Compared]) -> Figure | None:
    """A tie counts as half right."""
    known = [(task, a, b) for task, a, b in pairs if a is not None and b is not None]
    right = [(1 + np.sign(a - b)) / 2 for _, a, b in known]
    value, ends = rate(right, [task for task, *_ in known])
    return None if value is None else Figure(value=value, interval=ends, count=len(known))
