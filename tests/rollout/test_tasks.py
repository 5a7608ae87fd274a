import json

import pytest

from perstep import InputError
from perstep.rollout.data import read_rows
from perstep.rollout.tasks import Row, Tasks, split


def test_training_never_draws_a_held_out_seed():
    training = {
        task.seed for seed in (0, 1) for n in range(1, 50) for task in Tasks(seed).training(n, 8)
    }
    held_out = {task.seed for seed in (0, 1) for task in Tasks(seed).held_out(200)}
    assert (len(training), len(held_out), training & held_out) == (2 * 49 * 8, 400, set())


def test_each_pass_over_a_file_has_every_row_once():
    tasks = Tasks(0, [Row(str(i), i) for i in range(9)])
    drawn = [task.data for update in range(1, 10) for task in tasks.training(update, 2)]
    assert sorted(drawn[:9]) == sorted(drawn[9:]) == list(range(9))
    assert drawn[:9] != drawn[9:]


@pytest.mark.parametrize("name", ["tasks.json", "tasks.jsonl"])
def test_a_task_that_is_listed_twice_is_on_one_side_of_the_split(tmp_path, name):
    data = [{"q": i % 20} for i in range(40)]
    (path := tmp_path / name).write_text(
        json.dumps(data) if name.endswith("n") else "\n".join(map(json.dumps, data))
    )
    training, held_out = (
        {row.data["q"] for row in side} for side in split(read_rows(path), [], 200)
    )
    assert (len(training), len(held_out), training & held_out) == (16, 4, set())


def test_one_task_cannot_be_split():
    with pytest.raises(InputError, match="two different tasks"):
        split([Row("a", 1)], [], 200)
