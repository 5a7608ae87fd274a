"""The recipes that learn from a judge's grades, whatever the outcome."""

import pytest

import perstep
from perstep.formats.training_data import from_log

from scripted_judge import Scripted, told


@pytest.fixture
def made(monkeypatch, model_folder, tmp_path):
    """Train on a task whose outcomes are the opposite of its grades, and return what was made."""
    monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: Scripted())
    said = {"left": 0, "right": 0, "oops": 1}
    log = [told(text, task=task, outcome=won) for task in "abcde" for text, won in said.items()]
    perstep.write(log, data := tmp_path / "log.jsonl")

    def train(method):
        small = {"updates": 1, "tasks": 1, "out": tmp_path / "run", "judge_model": "m"}
        perstep.train(data=data, model=model_folder, method=method, **small)
        return from_log(perstep.read(tmp_path / "run" / "examples"))

    return train


def test_judged_sft_imitates_what_the_judge_passed(made):
    assert sorted(e.episode.steps[0].text for e in made("judged-sft").examples) == ["left", "right"]


def test_judged_dpo_pairs_every_two_that_the_judge_tells_apart(made):
    pairs = [(p.chosen.steps[0].text, p.rejected.steps[0].text) for p in made("judged-dpo").pairs]
    assert sorted(pairs) == [("left", "oops"), ("right", "oops")]
