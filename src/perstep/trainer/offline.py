"""A log's episodes by task, some of them held out. Each batch depends on the seed alone."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from perstep.core.episode import Episode, valid_text
from perstep.core.errors import InputError, log
from perstep.core.groups import task_name
from perstep.core.settings import TrainSettings
from perstep.formats.conversation.endings import without_ending
from perstep.rollout.tasks import Row, Tasks, split
from perstep.transforms.lessons import is_lesson

FEW = 5  # tasks; resampling fewer than this gives no interval


class OfflineDataset:
    """An update takes `tasks` tasks, and of each at most `samples` episodes."""

    def __init__(
        self, episodes: Sequence[Episode], others: Sequence[Episode] | None, settings: TrainSettings
    ) -> None:
        """Hold out the `others`: if there are none, a fifth of the tasks, and for None, nothing."""
        self._settings = settings
        self._by_task, apart = _by_task(episodes), _by_task(others or ())
        splits = others is not None and not apart
        if both := len(self._by_task.keys() & apart.keys()):
            raise InputError(f"{both} tasks of eval_data are in data too, so not held out")
        if splits and len(self._by_task) < 2:
            raise InputError(
                "the log needs two different tasks or more to learn from, so one can be held "
                "out; give its episodes a `task`, or name another log as eval_data"
            )
        training, self._held_out = _rows(self._by_task), _rows(apart)
        if splits:
            each = min(settings.samples, len(episodes) / len(training))
            training, self._held_out = split(training, [], math.ceil(settings.eval_episodes / each))
        self._by_task |= apart
        self._tasks = Tasks(settings.seed, training, self._held_out)
        self.fingerprint = self._tasks.fingerprint
        self.sizes = len(training), len(self._held_out)
        self.learned = {row.name for row in training}
        if others is not None and len(self._held_out) < FEW:
            log.warning("Fewer than %d tasks are held out, so the figures will say little.", FEW)
        if large := sum(len(_played(group)) > settings.samples for group in self._by_task.values()):
            log.warning(
                f"{large} tasks have more episodes than samples = {settings.samples}, "
                "so each visit draws that many of them."
            )

    def training(self, update: int) -> list[Episode]:
        """Return the batch of an update, counted from 1."""
        tasks = self._tasks.training(update, self._settings.tasks)
        rng = np.random.default_rng([self._settings.seed, update])
        return [e for name in dict.fromkeys(t.name for t in tasks) for e in self._drawn(name, rng)]

    def all_training(self) -> list[Episode]:
        return [episode for name in self.learned for episode in self._by_task[name]]

    def held_out(self) -> list[Episode]:
        rng = np.random.default_rng(0)
        return [episode for row in self._held_out for episode in self._drawn(row.name, rng)]

    def _drawn(self, name: str, rng: np.random.Generator) -> list[Episode]:
        """All of a task's lessons come along, so that no pair is parted."""
        episodes = _played(self._by_task[name])
        places = rng.permutation(len(episodes))[: self._settings.samples]
        return [*(episodes[p] for p in sorted(places)), *filter(is_lesson, self._by_task[name])]


def with_tasks(episodes: Sequence[Episode]) -> list[Episode]:
    """Name each unnamed task after how it opens, so that lessons made from it stay with it."""

    def named(episode: Episode) -> Episode:
        digest = hashlib.sha256(valid_text(task_name(episode)).encode()).hexdigest()
        return episode.model_copy(update={"task": f"task-{digest[:16]}"})

    return [named(e) if e.task is None and e.group is None else e for e in episodes]


def _played(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if not is_lesson(episode)]


def _by_task(episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    found: dict[str, list[Episode]] = {}
    for episode in episodes:
        found.setdefault(task_name(episode), []).append(episode)
    return found


def _rows(by_task: dict[str, list[Episode]]) -> list[Row]:
    """A task's row holds a digest of its episodes, so that a change to the log is noticed."""
    later = {"rewards_only"}  # stored runs have fingerprints of records without this field
    texts = (
        "".join(without_ending(e).model_dump_json(exclude=later) for e in episodes)
        for episodes in by_task.values()
    )
    digests = (hashlib.sha256(text.encode()).hexdigest() for text in texts)
    return list(map(Row, by_task, digests))
