"""Which tasks are played when. Each answer depends on the seed and the update alone."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from perstep.core.episode import canonical, valid_text
from perstep.core.errors import InputError, log

HELD_OUT_SHARE = 0.2
_SEEDS = 2**30  # held-out tasks have seeds below this, and training tasks the next as many


class Row(NamedTuple):
    """A task of the user's data."""

    name: str
    data: Any


class Task(NamedTuple):
    """What the episodes of one group share."""

    name: str
    seed: int
    data: Any = None


class Tasks:
    """An endless supply of tasks: seeds alone, or seeds with rows of a file."""

    def __init__(self, seed: int, training: Sequence[Row] = (), held_out: Sequence[Row] = ()):
        self._seed, self._training, self._held_out = seed, training, held_out

    @property
    def fingerprint(self) -> str | None:
        """A hash of the rows and their split, or None if there are none."""
        rows = canonical([self._training, self._held_out])
        return hashlib.sha256(rows.encode()).hexdigest()[:16] if self._training else None

    def training(self, update: int, count: int) -> list[Task]:
        """Return the tasks of an update, counted from 1. Rows are shuffled anew for each pass."""
        tasks, orders = [], {}
        for position in range((update - 1) * count, update * count):
            row = None
            if self._training:
                epoch, place = divmod(position, len(self._training))
                if epoch not in orders:
                    rng = np.random.default_rng([self._seed, epoch])
                    orders[epoch] = rng.permutation(len(self._training))
                row = self._training[orders[epoch][place]]
            tasks.append(_task(_SEEDS + self._env_seed(position), row))
        return tasks

    def extra(self, update: int, round_: int, count: int) -> list[Task]:
        """Return more training tasks for an update, drawn at random. Later updates keep theirs."""
        rng = np.random.default_rng([self._seed, update, round_])
        seeds = (_SEEDS + rng.integers(_SEEDS, size=count)).tolist()
        rows = [self._training[i] for i in rng.permutation(len(self._training))[:count]]
        return [_task(seed, rows[i % len(rows)] if rows else None) for i, seed in enumerate(seeds)]

    def held_out(self, count: int) -> list[Task]:
        """Return tasks that `training` never gives. Rows repeat, with new seeds, if too few."""
        rows = self._held_out
        return [
            _task(self._env_seed(i), rows[i % len(rows)] if rows else None) for i in range(count)
        ]

    def _env_seed(self, position: int) -> int:
        return (self._seed * 1_000_003 + position) % _SEEDS


def content_name(data: Any) -> str:
    """Return the name of a row that has no `id`."""
    return f"task-{hashlib.sha256(valid_text(canonical(data)).encode()).hexdigest()[:12]}"


def numbered(rows: Sequence[Row]) -> list[Row]:
    """Return a file's rows as some stored logs and runs name them: with no `id`, by their place."""
    names: dict[str, str] = {}
    for number, (name, data) in enumerate(rows, 1):
        names.setdefault(name, name.replace(content_name(data), f"row-{number}"))
    return [Row(names[name], data) for name, data in rows]


def split(rows: list[Row], held_out: list[Row], at_most: int) -> tuple[list[Row], list[Row]]:
    """Return training and held-out rows. Given none to hold out, take some, whatever the seed."""
    if held_out:
        return rows, _apart(rows, held_out)
    if not rows:
        return [], []
    names = sorted({row.name for row in rows}, key=lambda n: hashlib.sha256(n.encode()).digest())
    are_alike = len(rows) > 1 and all(row == rows[0] for row in rows)
    if are_alike:  # TRL's way to let an environment draw its own tasks
        log.warning("The rows of env.data are all alike, so only seeds are held out.")
        return rows, rows[:1]
    if len(names) < 2:
        raise InputError("env.data needs two different tasks or more, so one can be held out")
    held = set(names[: min(at_most, max(1, round(HELD_OUT_SHARE * len(names))))])
    return [r for r in rows if r.name not in held], [r for r in rows if r.name in held]


def _apart(rows: Sequence[Row], held_out: Sequence[Row]) -> list[Row]:
    if not rows:
        raise InputError("env.eval_data needs env.data, the tasks to train on")
    trained = {canonical(row.data) for row in rows}
    if both := sum(canonical(row.data) in trained for row in held_out):
        raise InputError(f"{both} tasks of env.eval_data are in env.data too, so not held out")
    return marked(held_out)


def unseen(learned: Collection[str], rows: Sequence[Row], seed: int, count: int) -> list[Task]:
    """Return tasks that have none of these names: some of the rows, or if there are none, seeds."""
    both = zip(rows, numbered(rows), strict=True)
    rest = [row for row, stored in both if row.name not in learned and stored.name not in learned]
    if rows and not rest:
        raise InputError("every task of env.data is learned from: name others as env.eval_data")
    tasks = Tasks(seed, held_out=rest).held_out(count + len(learned))
    return [task for task in tasks if task.name not in learned][:count]


def marked(held_out: Sequence[Row]) -> list[Row]:
    """Return the rows of `env.eval_data` under names that no row of `env.data` has."""
    return [Row(f"held-out/{row.name}", row.data) for row in held_out]


def _task(seed: int, row: Row | None) -> Task:
    return Task(row.name, seed, row.data) if row else Task(f"seed-{seed}", seed)
