"""What is taught after a failed attempt."""

import math
from functools import partial

import pytest
from retried import Guess

from perstep import Episode, Feedback, InputError
from perstep.core.decision import decisions
from perstep.methods import mucode, rise

from players import rollouts_in, roots
from scripted_judge import Scripted


def tried(*attempts, task="t"):
    """An attempt passes if it is in capitals."""
    steps = [{"action": a, "observation": "no", "turn_score": int(a.isupper())} for a in attempts]
    return Episode(messages=[{"role": "user", "content": "go"}], task=task, steps=steps)


def course(episode):
    return " ".join(step.text for step in episode.steps)


def test_each_retry_gets_the_best_of_its_draws_and_each_turn_its_own_weight():
    rollouts = rollouts_in(Guess)
    played = roots(rollouts, tasks=4, samples=3)
    data, counts = rise.best_retries(played, rollouts, branches=8)
    turns = sum(len(episode.steps) for episode in played)
    assert counts == {"retries": turns - 12, "passed": turns - 12}
    assert len(data.examples) == turns + counts["retries"] > turns
    for example in data.examples:
        steps = example.episode.steps
        right = steps[-1].text == example.episode.messages[0]["content"]
        expected = [0] * (len(steps) - 1) + [12.1825 if right else 1]
        assert example.step_weights == pytest.approx(expected, abs=1e-4)
    assert all(example.step_weights[-1] > 12 for example in data.examples[turns:])


def test_a_teacher_writes_the_retries(monkeypatch):
    monkeypatch.setattr(
        "perstep.models.loading._open_local", lambda *_: Scripted(lambda *_: "taught")
    )
    rollouts = rollouts_in(Guess)
    played = roots(rollouts, tasks=4, samples=3)
    data, counts = rise.best_retries(played, rollouts, branches=1, judge_model="teacher")
    taught = [e.episode for e in data.examples if e.episode.steps[-1].text == "taught"]
    assert len(taught) == counts["retries"] > 0
    assert all(len(episode.steps) > 1 for episode in taught)


def test_a_weight_that_would_overflow_is_refused():
    rollouts = rollouts_in(Guess)
    with pytest.raises(InputError, match="higher reward_temperature"):
        rise.best_retries(roots(rollouts, 4, 3), rollouts, reward_temperature=1e-3)


def test_the_verifier_sees_both_solutions_after_one_prompt():
    log = [tried("a", "B"), tried("c", "d"), tried("E"), tried("f", task="unsolved")]
    pairs = mucode.passing_over_failing(log).pairs
    found = [(course(pair.chosen), course(pair.rejected)) for pair in pairs]
    assert found == [("B", "a"), ("E", "c"), ("c B", "c d")]


def test_the_best_passing_solution_follows_failed_states_first(monkeypatch):
    likes = {"a": 9, "b": 1, "C": 2, "D": 3, "e": 5, "f": 0, "x": 1, "y": 2, "z": None}

    def verifier(engine, episodes):
        assert all(len(list(decisions(episode))) == 1 for episode in episodes)
        return [[Feedback(source="", score=likes[course(episode)])] for episode in episodes]

    monkeypatch.setattr(mucode, "step_scores", verifier)
    log = [tried("a", "b", "C"), tried("f", "e", "D"), tried("x", "y", "z", task="unsolved")]
    data, counts = mucode.relabelled(log, None, keep_per_task=4)
    courses = [course(example.episode) for example in data.examples]
    assert courses == ["D", "f D", "a D", "f e D", "x y", "y", "x y y"]
    assert all(math.fsum(e.step_weights) == e.step_weights[-1] == 1 for e in data.examples)
    assert counts == {"unsolved": 1}


@pytest.mark.parametrize(
    "part", [mucode.passing_over_failing, partial(rise.best_retries, rollouts=None)]
)
def test_steps_that_are_not_attempts_are_refused(part):
    with pytest.raises(InputError, match="--env retry"):
        part([Episode(steps=[{"action": "a"}, {"action": "b"}])])
