"""The credit that TRL and verl share, without either of them."""

import pytest

import perstep
from perstep.integrations.rows import RowCredit

SPANS = [[slice(0, 1), slice(2, 3)]] * 2


def tied():
    moves = ["up", "left"], ["up", "right"]
    steps = ([{"action": move} for move in played] for played in moves)
    return [perstep.Episode(steps=own, outcome=1, group="g") for own in steps]


def no_left(episodes):
    for episode in episodes:
        for step in episode.steps:
            yield step, -float(step.text == "left")


def as_rewarded(batch):
    return batch.reward


def test_a_judges_scores_are_added_to_the_turns_rewards():
    credit = RowCredit(as_rewarded, {"judge": no_left, "judge_scale": 0.25})
    assert credit(tied(), SPANS, 3)[0][:, ::2].tolist() == [[0, 1 - 0.25 / 2], [0, 1]]


def test_an_llm_judge_with_no_model_names_the_setting():
    with pytest.raises(perstep.InputError, match="judge_model"):
        RowCredit("graph", {"judge": "hindsight"})


def test_what_the_trainer_never_does_is_not_named_as_left_out(caplog):
    RowCredit("gigpo", {})
    assert "left out: kl = 0.01." in caplog.text


def test_missing_is_not_offered_for_a_signal_that_no_step_has(caplog):
    RowCredit("gtpo", {"signal": "absent", "missing": 0})(tied(), SPANS, 3)
    assert "lack the signal 'absent', and so" in caplog.text
