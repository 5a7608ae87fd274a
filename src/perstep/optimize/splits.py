"""Tasks to learn from, tasks to choose by, and tasks to report on."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from perstep.core.errors import InputError
from perstep.core.settings import OptimizeSettings
from perstep.rollout.tasks import Row, Task, Tasks, split


class Practice(NamedTuple):
    """All the tasks that a method can reach. `confirmation` is `validation` with new seeds."""

    batches: Iterator[list[Task]]
    validation: list[Task]
    confirmation: list[Task]


def splits(
    rows: list[Row], held_out: list[Row], settings: OptimizeSettings
) -> tuple[Practice, list[Task]]:
    """Return the tasks of the search, and those of the test. No two share a row or a seed."""
    if rows and len({row.name for row in rows}) < (least := 2 if held_out else 3):
        raise InputError(f"env.data needs {least} different tasks or more, to be split")
    rest, test = split(rows, held_out, settings.test_tasks)
    training, validation = split(rest, [], settings.validation_tasks)
    size = min(settings.validation_tasks, len(validation) or settings.validation_tasks)
    choosing, learning = Tasks(settings.seed, validation), Tasks(settings.seed, training)
    first = 2 * size // settings.tasks + 2  # the first batch whose seeds come after validation's
    practice = Practice(
        (learning.training(number, settings.tasks) for number in count(first)),
        choosing.training(1, size),
        choosing.training(2, size),
    )
    tested = min(settings.test_tasks, len(test) or settings.test_tasks)
    return practice, Tasks(settings.seed, held_out=test).held_out(tested)
