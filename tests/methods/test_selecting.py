"""Which steps are imitated, and how much."""

import pytest

from perstep import Data, Episode
from perstep.formats.training_data import marked_examples
from perstep.transforms.dataset import Account, RowSettings, dataset
from perstep.transforms.filters import successful
from perstep.transforms.sft import good_steps, successes

from training import imitations, weighted

ASK = [{"role": "user", "content": "go"}]


def said(action, score=None, source="human", edit=None, **keys):
    given = score is not None or edit is not None
    feedback = [{"source": source, "score": score, "edit": edit}] * given
    return {"action": action, "observation": "ok", "feedback": feedback} | keys


def played(*steps, **keys):
    steps = [said(step) if isinstance(step, str) else step for step in steps]
    return Episode(**{"messages": ASK, "task": "t", "steps": steps} | keys)


def taught(data):
    return imitations(data.examples)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ([played("a", "b", outcome=1), played("c", outcome=0)], "a b"),
        ([played("a", said("b", -1, edit="B"), "c", outcome=1)], "a c B"),
        ([played(said("a", 1), said("b", -1), "c", outcome=0)], "a"),
        ([played("a", said("b", -1)), played("c")], "a c"),
        ([played("a", outcome=1), played(said("b", 1, edit="B"), status="failed")], "a"),
        ([played("a", "b", outcome=1, parent={"episode": "e", "shared": 1})], "b"),
        ([played(said("a", train=False), "b", outcome=1)], "b"),
    ],
)
def test_good_steps_are_those_that_export_takes(log, expected):
    rows = dataset(log, "sft", RowSettings(row_per_turn=True), Account())
    assert taught(good_steps(log)) == expected.split()
    assert sorted(row["completion"][0]["content"] for _, row in rows) == sorted(expected.split())
    assert not marked_examples(Data(log))


def test_a_correction_follows_the_same_history_and_replaces_the_whole_turn():
    pieces = said("b", 1, observation=None), said("c", -1, edit="C", continues=True)
    data = good_steps(log := [played("a", *pieces, "d", outcome=0)])
    [example] = data.examples
    assert data.episodes == log
    assert weighted(example) == [("a", 0), ("b\n\nC", 1)]


def test_a_judge_counts_once_it_is_named():
    log = [played(said("a", 1, "rule"), said("b", -1, "rule"), outcome=1)]
    assert taught(good_steps(log)) == ["a", "b"]
    assert taught(good_steps(log, labels="rule")) == ["a"]


def test_each_task_gives_at_most_so_many_different_successes():
    easy = [played(word, outcome=1, task="easy") for word in "aabcd"]
    hard = [played("x", outcome=0), played("y", outcome=1), played("z", outcome=1, status="failed")]
    kept, counts = successes(easy + hard, keep_per_task=2)
    assert (taught(kept), len(kept.episodes), counts) == (
        ["a", "b", "y"],
        8,
        {"kept": 3, "tasks": 2},
    )


def test_a_successful_branch_is_imitated_from_its_start():
    branch = played("a", "c", outcome=1, parent={"episode": "e", "shared": 1})
    assert taught(successes([played("a", "b", outcome=0, id="e"), branch])[0]) == ["a", "c"]


def test_a_rating_of_the_episode_comes_before_its_outcome():
    def rated(word, outcome, score):
        return played(word, outcome=outcome, feedback=[{"source": "rule", "score": score}])

    log = [rated("a", 1, -1), rated("b", 0, 1), rated("c", None, 1), rated("d", 1, 0)]
    assert taught(successes(log, labels="rule")[0]) == ["b", "c", "d"]
    assert [episode.steps[0].text for episode in successful(log)] == ["a", "c", "d"]


def test_a_round_with_no_success_says_so(caplog):
    assert not taught(successes([played("a", outcome=0)])[0])
    assert "No episode of a round succeeded" in caplog.text
