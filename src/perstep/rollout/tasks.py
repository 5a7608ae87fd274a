"""Which tasks are played when. Each answer depends on the seed and the update alone."""

import hashlib
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from perstep.episode import canonical
from perstep.errors import InputError
from perstep.files import json_lines

HELD_OUT_SHARE = 0.2
_SEEDS = 2**30  # held-out tasks have seeds below this, and training tasks the next as many


class Row(NamedTuple):
    """An entry of a task file."""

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


def rows_of(task_file: str | None) -> list[Row]:
    """Return the rows of a run's task file, or none if it has no such file."""
    return read_rows(Path(task_file)) if task_file else []


def read_rows(path: Path) -> list[Row]:
    """Read a task file: JSON Lines, or a JSON list. Rows with one `id`, or equal, share a name."""
    names: dict[str, str] = {}
    rows = []
    for number, data in enumerate(_values(path), 1):
        has_id = isinstance(data, dict) and data.get("id") is not None
        name = (
            canonical(data["id"]) if has_id else names.setdefault(canonical(data), f"row-{number}")
        )
        rows.append(Row(name, data))
    if not rows:
        raise InputError(f"{path}: the file holds no tasks")
    return rows


def split(rows: Sequence[Row], at_most: int) -> tuple[list[Row], list[Row]]:
    """Return training and held-out rows. The split is the same whatever the run's seed."""
    names = sorted({row.name for row in rows}, key=lambda n: hashlib.sha256(n.encode()).digest())
    if len(names) < 2:
        raise InputError("the task file needs two different tasks or more, so one can be held out")
    held = set(names[: min(at_most, max(1, round(HELD_OUT_SHARE * len(names))))])
    return [r for r in rows if r.name not in held], [r for r in rows if r.name in held]


def _task(seed: int, row: Row | None) -> Task:
    return Task(row.name, seed, row.data) if row else Task(f"seed-{seed}", seed)


def _values(path: Path) -> list[Any]:
    if path.suffix == ".json" and path.is_file():
        content = path.read_bytes()
        if content.removeprefix(BOM_UTF8).lstrip().startswith(b"["):
            try:
                return list(from_json(content.removeprefix(BOM_UTF8)))
            except ValueError as error:
                raise InputError(f"{path}: not valid JSON: {error}") from error
    return [value for _, value in json_lines(path)]
